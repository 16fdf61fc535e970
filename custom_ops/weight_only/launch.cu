// Launches the planned kernel, and finishes a split product: out = bias + the splits' sums, in
// order.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "weight_only/plan.h"

namespace paddle_ext {
namespace {

constexpr int kThreads = 128, kRun = 4;

template <typename T>
__global__ void AddSplits(WeightOnlyGemm gemm, int splits, const float* partials) {
  const unsigned index = (blockIdx.x * kThreads + threadIdx.x) * kRun;
  const unsigned width = gemm.width(), size = gemm.m * width;
  if (index >= size) return;
  const T* bias = static_cast<const T*>(gemm.bias) + index % width;
  auto total = Vector<float, kRun>::From([&](int i) { return gemm.bias ? Widen(bias[i]) : 0; });
  WaitForPreviousKernel();
  constexpr int kInFlight = 8;
  for (int first = 0; first < splits; first += kInFlight) {
    Vector<float, kRun> sums[kInFlight] = {};
#pragma unroll
    for (int s = 0; s < kInFlight; ++s) {
      if (first + s < splits)
        sums[s] = Vector<float, kRun>::Load(partials + (first + s) * size + index);
    }
#pragma unroll
    for (const auto& sum : sums) total = total.From([&](int i) { return total[i] + sum[i]; });
  }
  Vector<T, kRun>::From([&](int i) { return total[i]; }).Store(static_cast<T*>(gemm.out) + index);
}

}  // namespace

Status Launch(const WeightOnlyGemm& gemm, const Queue& queue) {
  const WeightOnlyPlan plan = Plan(gemm, queue.gpu);
  if (plan.kernel == WeightOnlyKernel::kPanels) return LaunchPanels(gemm, queue);
  RETURN_IF_ERROR(plan.kernel == WeightOnlyKernel::kMma ? LaunchMma(gemm, plan, queue)
                                                        : LaunchWgmma(gemm, plan, queue));
  if (plan.splits == 1) return {};
  const Grid grid{CeilDiv(gemm.m * gemm.width(), kThreads * kRun), kThreads, 0, 1, Start::kEarly};
  return DispatchHalf(gemm.weight.dtype, [&](auto type) {
    return LaunchKernel(AddSplits<decltype(type)>, grid, queue, gemm, plan.splits,
                        static_cast<const float*>(queue.workspace));
  });
}

}  // namespace paddle_ext
