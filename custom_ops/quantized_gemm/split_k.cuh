// The split-K reduction: out = epilogue(the sum over the splits of partials[splits, m, width]).
//
// A thread makes four adjacent results, with the help of the threads below it where there are many
// splits (common/partial_sums.cuh). The kernel starts early, behind the mainloop that it finishes.
#pragma once

#include "common/partial_sums.cuh"
#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {

template <typename T, typename Epilogue>
__global__ void __launch_bounds__(PartialSummer::kThreads, 8)
    ReduceSplits(Problem problem, Epilogue epilogue, const float* partials, int splits,
                 PartialSummer summer) {
  constexpr int N = kVectorSize<float>, kSums = Epilogue::kSums;
  const int64_t columns = problem.width / kSums, index = summer.FirstColumn<N>(blockIdx.x);
  const bool inside = index < problem.m * columns;
  const int64_t column = index % columns, offset = (index - column) * kSums + column;
  WaitForPreviousKernel();

  Vector<float, N> sums[kSums];
#pragma unroll
  for (int section = 0; section < kSums; ++section) {
    if (section > 0) __syncthreads();
    sums[section] = summer.Sum<float, N>(partials + offset + section * columns, inside ? splits : 0,
                                         problem.m * problem.width);
  }
  if (!summer.HasTotal() || !inside) return;
  Vector<T, N>::From([&](int i) {
    float own[kSums];
#pragma unroll
    for (int section = 0; section < kSums; ++section) own[section] = sums[section][i];
    return epilogue.template At<T>(0, column + i, problem.width)(own);
  }).Store(static_cast<T*>(problem.out) + index);
}

template <typename Epilogue>
Status LaunchReduceSplits(const Problem& problem, const Epilogue& epilogue, const float* partials,
                          int splits, const Queue& queue) {
  const PartialSummer summer(splits);
  const int64_t blocks =
      summer.Blocks(problem.m * problem.width / Epilogue::kSums, kVectorSize<float>);
  const Grid grid{blocks, PartialSummer::kThreads, 0, 1, Start::kEarly};
  return DispatchHalf(problem.dtype, [&](auto type) {
    return LaunchKernel(ReduceSplits<decltype(type), Epilogue>, grid, queue, problem, epilogue,
                        partials, splits, summer);
  });
}

}  // namespace paddle_ext::quantized_gemm
