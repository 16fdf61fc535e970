// The launcher of linear_v2_grad, which runs the kernels that plan.cc has chosen.
#include "common/partial_sums.h"
#include "linear/plan.h"

namespace paddle_ext::linear {
namespace {

Status LaunchOnePass(const LinearV2Grad& linear, const LinearPlan& plan, const Queue& queue) {
  RETURN_IF_ERROR(LaunchNarrow(linear, plan, queue));
  const int64_t size = linear.k * linear.n;
  const PartialRun weight{plan.weight_sums, plan.splits, size, size, linear.weight_grad};
  const PartialRun bias{plan.bias_sums, plan.bias_rows(), linear.n, linear.n, linear.bias_grad};
  return Launch(PartialSums{linear.dtype, {weight, bias}}, queue);
}

}  // namespace

Status Launch(const LinearV2Grad& linear, const Queue& queue) {
  Arena arena(queue.workspace);
  const LinearPlan plan = Plan(linear, queue.gpu, arena);
  if (plan.kernel == LinearKernel::kNarrow) return LaunchOnePass(linear, plan, queue);
  if (linear.input_grad) RETURN_IF_ERROR(Launch(linear.InputGrad(), queue));
  if (plan.kernel == LinearKernel::kFusedWgradBias)
    return LaunchFusedWgradBias(linear, plan, queue);
  if (plan.kernel == LinearKernel::kEpilogue) {
    Gemm both = linear.WeightGrad();
    both.depth_sums = linear.bias_grad;
    both.sums_a = linear.transpose_weight;
    if (const Status status = Launch(both, queue); !status.unsupported) return status;
  }
  // The column sum runs between the GEMMs, where it finds part of out_grad in L2 and leaves part
  // there.
  if (linear.bias_grad) RETURN_IF_ERROR(Launch(linear.BiasGrad(), queue));
  return linear.weight_grad ? Launch(linear.WeightGrad(), queue) : Status{};
}

Status Launch(const LinearParamGrad& grad, const Queue& queue) {
  if (grad.bias.out) RETURN_IF_ERROR(Launch(grad.bias, queue));
  return Launch(grad.weight, queue);
}

}  // namespace paddle_ext::linear
