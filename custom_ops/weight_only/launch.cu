#include "common/partial_sums.h"
#include "weight_only/plan.h"

namespace paddle_ext {

Status Launch(const WeightOnlyGemm& gemm, const Queue& queue) {
  const WeightOnlyPlan plan = Plan(gemm, queue.gpu);
  if (plan.kernel == WeightOnlyKernel::kPanels) return LaunchPanels(gemm, queue);
  RETURN_IF_ERROR(plan.kernel == WeightOnlyKernel::kMma ? LaunchMma(gemm, plan, queue)
                                                        : LaunchWgmma(gemm, plan, queue));
  if (plan.splits == 1) return {};
  const int64_t size = gemm.m * gemm.width();
  const PartialRun splits{queue.workspace, plan.splits, size,        size,
                          gemm.out,        gemm.bias,   gemm.width()};
  return Launch(PartialSums{gemm.weight.dtype, {splits}}, queue);
}

}  // namespace paddle_ext
