#include "common/tune.h"
#include "linear/linear.h"

namespace paddle_ext {

Status Launch(const Linear& linear, const Queue& queue) { return Launch(linear.Out(), queue); }

Status Launch(const LinearGrad& linear, const Queue& queue) {
  if (const NarrowPlan plan = PlanNarrow(linear, queue.gpu); plan.slabs) return LaunchNarrow(linear, plan, queue);
  const int mode = Tune("LM", 0);
  if (mode) {
    Gemm w = linear.WeightGrad();
    if (mode == 1) w.bgrad = linear.bias_grad, w.bside = linear.transpose_weight;
    RETURN_IF_ERROR(Launch(linear.InputGrad(), queue));
    if (mode == 2) RETURN_IF_ERROR(Launch(linear.BiasGrad(), queue));
    return Launch(w, queue);
  }
  if (linear.bias_grad) RETURN_IF_ERROR(Launch(linear.BiasGrad(), queue));
  if (linear.input_grad) RETURN_IF_ERROR(Launch(linear.InputGrad(), queue));
  if (linear.weight_grad) RETURN_IF_ERROR(Launch(linear.WeightGrad(), queue));
  return {};
}

Status Launch(const LinearParamGrad& grad, const Queue& queue) {
  if (grad.bias.out) RETURN_IF_ERROR(Launch(grad.bias, queue));
  return Launch(grad.weight, queue);
}

}  // namespace paddle_ext
