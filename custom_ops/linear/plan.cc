#include "linear/plan.h"

#include <cmath>
#include <deque>

namespace paddle_ext::linear {
namespace {

constexpr int64_t kMostTiles = 1 << 20;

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
  for (int tile = 0; tile < static_cast<int>(std::size(kParamTiles)); ++tile) {
    const auto [rows, columns, step_cost] = kParamTiles[tile];
    const int64_t tiles_k = CeilDiv(linear.k, linear.transpose_weight ? columns : rows);
    const int64_t tiles_n = CeilDiv(linear.n, linear.transpose_weight ? rows : columns);
    // Small tiles are bound by L2. They suit only a small weight, and gain nothing from a cluster.
    const bool is_small = rows * columns <= 128 * 128;
    const int64_t tiles = tiles_k * tiles_n, left_over = tiles % gpu.sm_count;
    if (tiles_k < kFewestParamTilesK || tiles > (is_small ? gpu.sm_count : kMostTiles)) continue;
    LinearPlan plan{LinearKernel::kParamGrad,
                    static_cast<int>(tiles_k),
                    static_cast<int>(tiles_n),
                    1,
                    tile,
                    static_cast<int>(tiles - left_over)};
    body(plan);
    if (left_over == 0) continue;
    // The most slabs that fit in one more wave, and in two.
    for (int waves = 1; waves <= (is_small ? 1 : 2); ++waves) {
      const int slabs = Min(waves * gpu.sm_count / left_over, linear.m / kBoxSide);
      if (slabs == plan.slabs) continue;
      plan.slabs = slabs;
      body(plan);
    }
    plan.slabs = plan.cluster = 2;
    if (2 * tiles <= gpu.sm_count && !is_small) body(plan);
  }
}

// The costs are in microseconds. They are fitted to the plans' times at 600 random sizes on an
// H100, where the plan that they choose is on average 2% slower than the best.
LinearPlan PlanFastest(const LinearGrad& linear, const Gpu& gpu) {
  const double scale = 132.0 / gpu.sm_count, steps = CeilDiv(linear.m, kBoxSide);
  LinearPlan best{LinearKernel::kSteps};
  double least = 10.8 + scale * linear.m * linear.n * (3.227e-9 * linear.k + 9.45e-7);
  ForEachTiling(linear, gpu, [&](const LinearPlan& plan) {
    const ParamTile& tile = kParamTiles[plan.tile];
    // Rows that do not start on a line of L2 slow the loads of a weight that fills a wave.
    const bool is_slowed = (linear.k | linear.n) % kBoxSide != 0 && plan.whole_tiles > 0;
    const double step = tile.step_cost + is_slowed * 8.5e-6 * tile.size();
    const int slabs = plan.split_tiles() * plan.slabs;
    double cost = plan.whole_tiles / gpu.sm_count * (2.5 + steps * step) +
                  CeilDiv(slabs, gpu.sm_count) * (2.5 + std::ceil(steps / plan.slabs) * step);
    if (plan.leaves_partials()) cost += 1.4 + scale * 1.84e-6 * slabs * tile.size();
    if (plan.cluster > 1) cost += 4.9;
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

void LayOut(LinearPlan& plan, const LinearGrad& linear, const Gpu& gpu, Arena& arena) {
  const bool is_tiled = plan.kernel == LinearKernel::kParamGrad;
  const int64_t tile = kParamTiles[plan.tile].size();
  if (plan.leaves_partials()) {
    const int64_t slab = is_tiled ? plan.split_tiles() * tile : linear.k * linear.n;
    plan.weight_sums = arena.Take<float>(plan.slabs * slab);
    plan.bias_sums = arena.Take<float>(plan.bias_rows() * linear.n);
  }
  if (is_tiled && linear.m > kLongestSum) plan.carries = arena.Take<BFloat16>(gpu.sm_count * tile);
}

}  // namespace

LinearPlan Plan(const LinearGrad& linear, const Gpu& gpu, Arena& arena) {
  LinearPlan plan = ChooseKernel(linear, gpu);
  LayOut(plan, linear, gpu, arena);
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
