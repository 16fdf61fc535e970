#include "linear/plan.h"

namespace paddle_ext::linear {
namespace {

const KernelName kStepsKernel{"cuBLASLt, column sum"}, kNarrowKernel{"one pass, wgmma"},
    kParamGradKernel{"cuBLASLt, weight and bias in one pass"},
    kEpilogueKernel{"cuBLASLt with a bias epilogue"};

Choice ChooseSteps(bool multiplies, const ColumnSum& bias, const Gpu& gpu) {
  const int64_t sums = bias.out ? Plan(bias, gpu).workspace_bytes : 0;
  if (!multiplies) return {kColumnSumKernel, sums};
  return {bias.out ? kStepsKernel : kCublasKernel, Max(sums, kGemmWorkspaceBytes)};
}

// TMA needs rows of whole 16-byte vectors, and counts rows in 32 bits.
bool CanFuse(const LinearGrad& linear, const Gpu& gpu) {
  return gpu.arch == 90 && SizeOf(linear.dtype) == 2 && linear.weight_grad && linear.k > 0 &&
         linear.k % 8 == 0 && linear.n % 8 == 0 && linear.m < 1 << 30 &&
         !(linear.bias_grad && linear.scalar_bias);
}

LinearPlan Tiled(LinearKernel kernel, int tile_k, int tile_n, const LinearGrad& linear,
                 const Gpu& gpu) {
  const int tiles_k = CeilDiv(linear.k, tile_k), tiles_n = CeilDiv(linear.n, tile_n);
  const int slabs = Clamp(gpu.sm_count / tiles_k / tiles_n, 1, CeilDiv(linear.m, 2 * kBoxSide));
  return {kernel, tiles_k, tiles_n, slabs};
}

LinearPlan ChooseKernel(const LinearGrad& linear, const Gpu& gpu) {
  if (!CanFuse(linear, gpu)) return {LinearKernel::kSteps};
  if (linear.input_grad && Max(linear.k, linear.n) <= kNarrowWidth) {
    return Tiled(LinearKernel::kNarrow, kNarrowTile, kNarrowWidth, linear, gpu);
  }
  // cuBLASLt's own bias sum slows a large product by more than a pass costs, but saves a launch.
  if (linear.bias_grad && linear.m <= 1024 && linear.k * linear.n <= 1 << 20)
    return {LinearKernel::kEpilogue};
  // A pass for the bias adds about 300 / k to the time of W_grad. One wave of our tiles must waste
  // less than that, and have the rows to pay for its partial sums.
  const LinearPlan plan = Tiled(LinearKernel::kParamGrad, kParamTile, kParamTile, linear, gpu);
  const double use =
      1.0 * linear.k * linear.n * plan.slabs / (gpu.sm_count * kParamTile * kParamTile);
  const bool wins = linear.bias_grad && plan.blocks() <= gpu.sm_count &&
                    use * (1 + 300.0 / linear.k) > 1 && linear.m >= 1024 * plan.slabs;
  return wins ? plan : LinearPlan{LinearKernel::kSteps};
}

}  // namespace

LinearPlan Plan(const LinearGrad& linear, const Gpu& gpu, Arena& arena) {
  LinearPlan plan = ChooseKernel(linear, gpu);
  plan.weight_sums = arena.Take<float>(plan.slabs * linear.k * linear.n);
  plan.bias_sums = arena.Take<float>(plan.slabs * plan.tiles_k * linear.n);
  return plan;
}

Choice Choose(const LinearGrad& linear, const Gpu& gpu) {
  Arena arena;
  switch (Plan(linear, gpu, arena).kernel) {
    case LinearKernel::kNarrow:
      return {kNarrowKernel, arena.bytes()};
    case LinearKernel::kParamGrad:
      return {kParamGradKernel, Max(arena.bytes(), kGemmWorkspaceBytes)};
    case LinearKernel::kEpilogue:
      return {kEpilogueKernel, kGemmWorkspaceBytes};
    default:
      return ChooseSteps(linear.input_grad || linear.weight_grad, linear.BiasGrad(), gpu);
  }
}

Choice Choose(const LinearParamGrad& grad, const Gpu& gpu) {
  return ChooseSteps(true, grad.bias, gpu);
}

}  // namespace paddle_ext::linear
