// A product with a weight W[k, n] that is stored packed and decoded on the way. Each format derives
// its argument struct from this one.
#pragma once

#include <functional>

#include "common/gemm.h"

namespace paddle_ext {

// A block of W.
struct Panel {
  int64_t first_k, k, first_n, n;
};

// Forward:  out[m, n] = in[m, k] @ W + bias.        Backward:  out[m, k] = in[m, n] @ W^T.
struct Product {
  Dtype dtype;
  bool backward;
  int64_t m, depth, width;
  const void *in, *bias;
  void* out;

  // The panel that makes up to `most` columns of the product, from `first` on.
  Panel PanelAt(int64_t first, int64_t most) const {
    const int64_t size = Min(most, width - first);
    return backward ? Panel{first, size, 0, depth} : Panel{0, depth, first, size};
  }

  // The plain product that makes a panel's columns from its decoded [k, n].
  Gemm With(const Panel& panel, Operand decoded) const {
    const int64_t first = backward ? panel.first_k : panel.first_n;
    decoded.transposed ^= backward;
    return {dtype,
            m,
            backward ? panel.k : panel.n,
            depth,
            {in, depth},
            decoded,
            Advance(out, first, dtype),
            width,
            bias ? Advance(bias, first, dtype) : nullptr};
  }
};

// `decode` writes a panel in fp32, with the values rounded to the product's dtype, and says how it
// lies. Panels start on a multiple of 64.
void MultiplyOnCpu(const Product& product,
                   const std::function<Operand(const Panel&, float*)>& decode);

}  // namespace paddle_ext
