#include "linear/plan.h"

#include <deque>

namespace paddle_ext::linear {
namespace {

constexpr int64_t kMostItems = 1 << 20, kMostPartialBytes = 48 << 20;

const KernelName kStepsKernel{"cuBLASLt, column sum"}, kNarrowKernel{"one pass, wgmma"},
    kClusterKernel{"cuBLASLt, weight and bias in one pass, split in a cluster"},
    kEpilogueKernel{"cuBLASLt with a bias epilogue"};

const std::deque<KernelName> kTileKernels = [] {
  std::deque<KernelName> names;
  for (const ParamTile& tile : kParamTiles) {
    names.emplace_back("cuBLASLt, weight and bias in one pass, " + std::to_string(tile.rows) +
                       " x " + std::to_string(tile.columns));
  }
  return names;
}();

Choice ChooseSteps(bool multiplies, const ColumnSum& bias, const Gpu& gpu) {
  const int64_t sums = bias.out ? Plan(bias, gpu).workspace_bytes : 0;
  if (!multiplies) return {kColumnSumKernel, sums};
  return {bias.out ? kStepsKernel : kCublasKernel, Max(sums, kGemmWorkspaceBytes)};
}

// TMA needs rows of whole 16-byte vectors, and counts rows in 32 bits.
bool CanFuse(const LinearGrad& linear, const Gpu& gpu) {
  return gpu.arch == 90 && SizeOf(linear.dtype) == 2 && linear.weight_grad && linear.k > 0 &&
         linear.n > 0 && linear.k % 8 == 0 && linear.n % 8 == 0 && linear.m < 1 << 30 &&
         !(linear.bias_grad && linear.scalar_bias);
}

LinearPlan PlanNarrow(const LinearGrad& linear, const Gpu& gpu) {
  const int tiles_k = CeilDiv(linear.k, kNarrowTile);
  const int slabs = Clamp(gpu.sm_count / tiles_k, 1, CeilDiv(linear.m, 2 * kBoxSide));
  return {LinearKernel::kNarrow, tiles_k, 1, slabs};
}

// Calls `body(plan)` for each way to run LinearKernel::kParamGrad.
template <typename Body>
void ForEachTiling(const LinearGrad& linear, const Gpu& gpu, Body body) {
  const int64_t slab_bytes = linear.k * linear.n * sizeof(float);
  const int most_slabs = Clamp(kMostPartialBytes / slab_bytes, 1, linear.m / kBoxSide);
  for (int tile = 0; tile < static_cast<int>(std::size(kParamTiles)); ++tile) {
    const auto [rows, columns, step_cost] = kParamTiles[tile];
    const int64_t tiles_k = CeilDiv(linear.k, linear.transpose_weight ? columns : rows);
    const int64_t tiles_n = CeilDiv(linear.n, linear.transpose_weight ? rows : columns);
    // Small tiles are bound by L2. They suit only a small weight, and gain nothing from a cluster.
    const bool is_small = rows * columns <= 128 * 128;
    const int64_t most_items = is_small ? gpu.sm_count : kMostItems;
    if (tiles_k < kFewestParamTilesK) continue;
    for (int slabs = Min(CeilDiv(linear.m, kLongestSum), most_slabs); slabs <= most_slabs;
         ++slabs) {
      if (tiles_k * tiles_n * slabs > most_items) break;
      LinearPlan plan{LinearKernel::kParamGrad, static_cast<int>(tiles_k),
                      static_cast<int>(tiles_n), slabs, tile};
      body(plan);
      plan.cluster = 2;
      if (slabs == 2 && plan.items() <= gpu.sm_count && !is_small) body(plan);
      if (plan.items() > 4 * gpu.sm_count) break;  // The waves are full enough.
    }
  }
}

// The costs are a least-squares fit to the differences between the plans' times, in microseconds,
// at 300 random sizes on an H100. The plan that they choose is on average 1% slower than the best.
LinearPlan PlanFastest(const LinearGrad& linear, const Gpu& gpu) {
  const double weights = 1.0 * linear.k * linear.n, scale = 132.0 / gpu.sm_count;
  LinearPlan best{LinearKernel::kSteps};
  double least = 5.2 + scale * linear.m * (1.353e-9 * weights + 7.65e-7 * linear.n);
  ForEachTiling(linear, gpu, [&](const LinearPlan& plan) {
    const int64_t steps = CeilDiv(linear.m, kBoxSide * plan.slabs);
    const double cost =
        CeilDiv(plan.items(), gpu.sm_count) * (2.4 + steps * kParamTiles[plan.tile].step_cost) +
        (plan.leaves_partials() ? scale * 1.69e-6 * plan.slabs * weights
                                : 3.0 * (plan.cluster - 1));
    if (cost < least) best = plan, least = cost;
  });
  return best;
}

LinearPlan ChooseKernel(const LinearGrad& linear, const Gpu& gpu) {
  if (!CanFuse(linear, gpu)) return {LinearKernel::kSteps};
  if (linear.input_grad && Max(linear.k, linear.n) <= kNarrowWidth) {
    return PlanNarrow(linear, gpu);
  }
  // cuBLASLt's own bias sum slows a large product by more than a pass costs, but saves a launch.
  if (linear.bias_grad && linear.m <= 1024 && linear.k * linear.n <= 1 << 20)
    return {LinearKernel::kEpilogue};
  const bool has_pass = linear.bias_grad && linear.m > 1024;
  return has_pass ? PlanFastest(linear, gpu) : LinearPlan{LinearKernel::kSteps};
}

}  // namespace

LinearPlan Plan(const LinearGrad& linear, const Gpu& gpu, Arena& arena) {
  LinearPlan plan = ChooseKernel(linear, gpu);
  if (!plan.leaves_partials()) return plan;
  plan.weight_sums = arena.Take<float>(plan.slabs * linear.k * linear.n);
  plan.bias_sums = arena.Take<float>(plan.bias_rows() * linear.n);
  return plan;
}

Choice Choose(const LinearGrad& linear, const Gpu& gpu) {
  Arena arena;
  const LinearPlan plan = Plan(linear, gpu, arena);
  switch (plan.kernel) {
    case LinearKernel::kNarrow:
      return {kNarrowKernel, arena.bytes()};
    case LinearKernel::kParamGrad:
      return {plan.cluster > 1 ? kClusterKernel : kTileKernels[plan.tile],
              Max(arena.bytes(), kGemmWorkspaceBytes)};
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
