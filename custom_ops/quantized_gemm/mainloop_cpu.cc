// The quantized GEMM on the CPU. Threads share out the columns of the result. Each dequantizes
// panels of the weight that fit its cache into fp32, multiplies them with BLAS, and applies the
// epilogue.
#include <vector>

#include "common/parallel.h"
#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {
namespace {

// Writes `count` columns of results from `first` on. `sums` is [kSums, m, count].
template <typename T, typename Epilogue>
void StoreResults(const Problem& problem, int64_t matrix, const Epilogue& epilogue,
                  const float* sums, int64_t first, int64_t count) {
  std::vector<decltype(epilogue.template At<T>(0, 0, 0))> columns;
  columns.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    columns.push_back(epilogue.template At<T>(matrix, first + i, problem.width));
  }
  for (int64_t row = 0; row < problem.m; ++row) {
    T* out = static_cast<T*>(problem.out) + row * (problem.width / Epilogue::kSums) + first;
    for (int64_t i = 0; i < count; ++i) {
      float own[Epilogue::kSums];
      for (int s = 0; s < Epilogue::kSums; ++s) own[s] = sums[(s * problem.m + row) * count + i];
      out[i] = Narrow<T>(columns[i](own));
    }
  }
}

}  // namespace

template <typename Epilogue>
void MultiplyOnCpu(const Problem& problem, int64_t matrix, const Epilogue& epilogue,
                   const std::function<Operand(const Panel&, float*)>& dequantize) {
  const int64_t m = problem.m, depth = problem.depth, columns = problem.width / Epilogue::kSums;
  const int64_t step = m < 64 ? kChunk : 4 * kChunk;
  DispatchHalf(problem.dtype, [&](auto type) {
    using T = decltype(type);
    std::vector<float> in(m * depth);
    ParallelForEach(in.size(), 1,
                    [&](int64_t i) { in[i] = Widen(static_cast<const T*>(problem.in)[i]); });

    ParallelFor(CeilDiv(columns, kChunk), kChunk * depth, [&](int64_t begin, int64_t end) {
      std::vector<float> panel(step * depth), sums(Epilogue::kSums * m * step);
      const int64_t last = Min(end * kChunk, columns);
      for (int64_t first = begin * kChunk; first < last; first += step) {
        const int64_t count = Min(step, last - first);
        for (int section = 0; section < Epilogue::kSums; ++section) {
          const Operand weight =
              dequantize(problem.PanelAt(section * columns + first, count), panel.data());
          RunOnCpu(Gemm{Dtype::kFloat32, m, count, depth, Operand{in.data(), depth},
                        problem.AsOperand(weight), &sums[section * m * count], count});
        }
        StoreResults<T>(problem, matrix, epilogue, sums.data(), first, count);
      }
    });
  });
}

using Dequantize = std::function<Operand(const Panel&, float*)>;
template void MultiplyOnCpu(const Problem&, int64_t, const AddBias&, const Dequantize&);
template void MultiplyOnCpu(const Problem&, int64_t, const SwiGlu&, const Dequantize&);

}  // namespace paddle_ext::quantized_gemm
