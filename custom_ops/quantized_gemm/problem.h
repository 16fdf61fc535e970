// A GEMM whose weight W[K, N] is stored in a packed format, and dequantized on the way.
//
//   forward:   out[m, N] = epilogue(in[m, K] @ W)
//   backward:  out[m, K] = epilogue(in[m, N] @ W^T)
//
// To describe both at once, we call the axis that is summed over the depth, and the other axis of W
// the width. The rows of `in` are tokens, and the columns of W are channels.
#pragma once

#include "common/gemm.h"

namespace paddle_ext::quantized_gemm {

// Every format stores K in chunks of this many values, which share a scale.
inline constexpr int kChunk = 64;

struct WeightSizes {
  int64_t k, n;
};

// A block of W.
struct Panel {
  int64_t first_k, k, first_n, n;
};

struct Problem {
  Dtype dtype;  // Of `in` and `out`: float16 or bfloat16.
  bool backward;
  int64_t m, depth, width;
  const void* in;
  void* out;
  int first_channel = 0;  // A forward may start at any multiple of 64 of W's channels.

  // The panel of W that gives `count` sums of each token, from sum `first` on.
  Panel PanelAt(int64_t first, int64_t count) const {
    return backward ? Panel{first, count, 0, depth} : Panel{0, depth, first_channel + first, count};
  }

  // A dequantized [k, n] panel, as the right operand of a plain GEMM.
  Operand AsOperand(Operand panel) const {
    return {panel.data, panel.stride, panel.transposed != backward};
  }
};

}  // namespace paddle_ext::quantized_gemm
