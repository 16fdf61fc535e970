// Packed products on the CPU. Threads share out the result's columns. Each decodes panels of the
// weight that fit its cache into fp32, and multiplies them with BLAS.
#include <vector>

#include "common/numbers.h"
#include "common/parallel.h"
#include "fused/product.h"

namespace paddle_ext {

void MultiplyOnCpu(const Product& product,
                   const std::function<Operand(const Panel&, float*)>& decode) {
  constexpr int64_t kUnit = 64;
  const int64_t m = product.m, depth = product.depth, step = m < 64 ? kUnit : 4 * kUnit;
  DispatchHalf(product.dtype, [&](auto type) {
    using T = decltype(type);
    std::vector<float> in(m * depth);
    ParallelForEach(in.size(), 1,
                    [&](int64_t i) { in[i] = Widen(static_cast<const T*>(product.in)[i]); });

    ParallelFor(CeilDiv(product.width, kUnit), kUnit * depth, [&](int64_t begin, int64_t end) {
      std::vector<float> decoded(step * depth), sums(m * step);
      for (int64_t first = begin * kUnit; first < end * kUnit; first += step) {
        const Panel panel = product.PanelAt(first, Min(step, end * kUnit - first));
        const Gemm narrow = product.With(panel, decode(panel, decoded.data()));
        const int64_t width = narrow.n;
        RunOnCpu(Gemm{
            Dtype::kFloat32, m, width, depth, {in.data(), depth}, narrow.b, sums.data(), width});
        const T* bias = static_cast<const T*>(narrow.bias);
        for (int64_t row = 0; row < m; ++row) {
          T* out = static_cast<T*>(narrow.out) + row * narrow.out_stride;
          for (int64_t i = 0; i < width; ++i) {
            out[i] = Narrow<T>(sums[row * width + i] + (bias ? Widen(bias[i]) : 0));
          }
        }
      }
    });
  });
}

}  // namespace paddle_ext
