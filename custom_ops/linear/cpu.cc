#include "linear/linear.h"

namespace paddle_ext::linear {

void RunOnCpu(const Linear& linear) { RunOnCpu(linear.Out()); }

void RunOnCpu(const LinearV2Grad& linear) {
  if (linear.input_grad) RunOnCpu(linear.InputGrad());
  if (linear.weight_grad) RunOnCpu(linear.WeightGrad());
  if (linear.bias_grad) RunOnCpu(linear.BiasGrad());
}

void RunOnCpu(const LinearParamGrad& grad) {
  if (grad.bias.out) RunOnCpu(grad.bias);
  RunOnCpu(grad.weight);
}

}  // namespace paddle_ext::linear
