// The choice of kernels for a linear layer's gradients. Pure functions of sizes and the GPU.
#include "common/tune.h"
#include "linear/linear.h"

namespace paddle_ext {
namespace {

Choice ChooseSteps(bool multiplies, const ColumnSum& bias, const Gpu& gpu) {
  const int64_t sums = bias.out ? Plan(bias, gpu).workspace_bytes : 0;
  if (!multiplies) return {"column sum", sums};
  return {bias.out ? "cuBLASLt, column sum" : "cuBLASLt", Max(sums, kGemmWorkspaceBytes)};
}

}  // namespace

NarrowPlan PlanNarrow(const LinearGrad& linear, const Gpu& gpu) {
  const bool wanted = linear.input_grad && linear.weight_grad && !(linear.bias_grad && linear.scalar_bias);
  const auto fits = [](int64_t size) { return size > 0 && size <= 256 && size % 8 == 0; };
  const bool suits = SizeOf(linear.dtype) == 2 && fits(linear.k) && fits(linear.n) && linear.m < 1 << 30;
  if (gpu.arch != 90 || !wanted || !suits || Tune("LM", 0)) return {};
  // A slab's partial sums cost about as much as a few steps.
  const int tiles = CeilDiv(linear.k, kNarrowDepth);
  return {tiles, static_cast<int>(Clamp(gpu.sm_count / tiles, 1, CeilDiv(linear.m, 2 * kNarrowRows)))};
}

Choice Choose(const LinearGrad& linear, const Gpu& gpu) {
  if (const int64_t slabs = PlanNarrow(linear, gpu).slabs) {
    return {"one pass, wgmma", slabs * (linear.k + 1) * linear.n * SizeOf(Dtype::kFloat32)};
  }
  return ChooseSteps(linear.input_grad || linear.weight_grad, linear.BiasGrad(), gpu);
}

Choice Choose(const LinearParamGrad& grad, const Gpu& gpu) { return ChooseSteps(true, grad.bias, gpu); }

}  // namespace paddle_ext
