#include "linear/linear.h"

namespace paddle_ext {

Status Launch(const Linear& linear, const Queue& queue) { return Launch(linear.Out(), queue); }

Status Launch(const LinearGrad& linear, const Queue& queue) {
  if (linear.bias_grad) RETURN_IF_ERROR(Launch(linear.BiasGrad(), queue));
  if (linear.input_grad) RETURN_IF_ERROR(Launch(linear.InputGrad(), queue));
  if (linear.weight_grad) RETURN_IF_ERROR(Launch(linear.WeightGrad(), queue));
  return {};
}

}  // namespace paddle_ext
