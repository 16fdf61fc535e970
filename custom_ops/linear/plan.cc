#include "linear/plan.h"

#include <cmath>
#include <deque>

namespace paddle_ext::linear {
namespace {

constexpr int64_t kMostTiles = 1 << 20;

// cuBLASLt's own bias sum saves a launch, but slows a larger product by more than a pass costs.
constexpr int64_t kMostEpilogueRows = 1024, kMostEpilogueWeights = 1 << 20;

const KernelName kUnfusedKernel{"cuBLASLt, column sum"}, kNarrowKernel{"one pass, wgmma"},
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

Choice ChooseUnfused(bool multiplies, const ColumnSum& bias, const Gpu& gpu) {
  const int64_t sums = bias.out ? Plan(bias, gpu).workspace_bytes : 0;
  if (!multiplies) return {kColumnSumKernel, sums};
  return {bias.out ? kUnfusedKernel : kCublasKernel, Max(sums, kGemmWorkspaceBytes)};
}

// TMA needs rows of whole 16-byte vectors, and counts rows in 32 bits.
bool CanFuse(const LinearV2Grad& linear, const Gpu& gpu) {
  return gpu.arch == 90 && SizeOf(linear.dtype) == 2 && linear.weight_grad && linear.k > 0 &&
         linear.n > 0 && linear.k % 8 == 0 && linear.n % 8 == 0 && linear.m < 1 << 30 &&
         !(linear.bias_grad && linear.scalar_bias);
}

LinearPlan PlanNarrow(const LinearV2Grad& linear, const Gpu& gpu) {
  const int tiles_k = CeilDiv(linear.k, kNarrowTile);
  const int splits = Clamp(gpu.sm_count / tiles_k, 1, CeilDiv(linear.m, 2 * kBoxSide));
  return {LinearKernel::kNarrow, tiles_k, 1, splits};
}

// Calls `body(plan)` for each way to run LinearKernel::kFusedWgradBias.
template <typename Body>
void ForEachTiling(const LinearV2Grad& linear, const Gpu& gpu, Body body) {
  for (int tile = 0; tile < static_cast<int>(std::size(kParamTiles)); ++tile) {
    const int rows = kParamTiles[tile].rows, columns = kParamTiles[tile].columns;
    const int64_t tiles_k = CeilDiv(linear.k, linear.transpose_weight ? columns : rows);
    const int64_t tiles_n = CeilDiv(linear.n, linear.transpose_weight ? rows : columns);
    // Small tiles are bound by L2. They suit only a small weight, and gain nothing from a cluster.
    const bool is_small = kParamTiles[tile].size() <= 128 * 128;
    const int64_t tiles = tiles_k * tiles_n, left_over = tiles % gpu.sm_count;
    if (tiles_k < kFewestParamTilesK || tiles > (is_small ? gpu.sm_count : kMostTiles)) continue;
    LinearPlan plan{LinearKernel::kFusedWgradBias,
                    static_cast<int>(tiles_k),
                    static_cast<int>(tiles_n),
                    1,
                    tile,
                    static_cast<int>(tiles - left_over)};
    body(plan);
    if (left_over == 0) continue;
    // The most splits that fit in one more wave, and in two.
    for (int waves = 1; waves <= (is_small ? 1 : 2); ++waves) {
      const int splits = Min(waves * gpu.sm_count / left_over, linear.m / kBoxSide);
      if (splits == plan.splits) continue;
      plan.splits = splits;
      body(plan);
    }
    plan.splits = plan.cluster = 2;
    if (2 * tiles <= gpu.sm_count && !is_small) body(plan);
  }
}

// The costs are in microseconds. They are fitted to the plans' times at 600 random sizes on an
// H100, where the plan that they choose is on average 2% slower than the best.
constexpr double kFittedSms = 132;
constexpr double kUnfusedLaunches = 10.8;
constexpr double kCublasTerm = 3.227e-9;    // For each multiply-add of the weight's gradient.
constexpr double kColumnSumTerm = 9.45e-7;  // For each element of out_grad.
constexpr double kWave = 2.5;               // To fill the stages, and to store the tiles.
constexpr double kMisalignedStep = 8.5e-6;  // For each element of a tile, in each step.
constexpr double kReduceLaunch = 1.4;
constexpr double kPartialSum = 1.84e-6;  // To store one, and to add it later.
constexpr double kClusterSum = 4.9;

LinearPlan PlanFastest(const LinearV2Grad& linear, const Gpu& gpu) {
  const double scale = kFittedSms / gpu.sm_count, steps = CeilDiv(linear.m, kBoxSide);
  LinearPlan best{LinearKernel::kUnfused};
  double least =
      kUnfusedLaunches + scale * linear.m * linear.n * (kCublasTerm * linear.k + kColumnSumTerm);
  ForEachTiling(linear, gpu, [&](const LinearPlan& plan) {
    const ParamTile& tile = kParamTiles[plan.tile];
    // Rows that do not start on a line of L2 slow the loads of a weight that fills a wave.
    const bool is_slowed = (linear.k | linear.n) % kBoxSide != 0 && plan.whole_tiles > 0;
    const double step = tile.step_cost + is_slowed * kMisalignedStep * tile.size();
    const int partials = plan.split_tiles() * plan.splits;
    double cost = plan.whole_tiles / gpu.sm_count * (kWave + steps * step) +
                  CeilDiv(partials, gpu.sm_count) * (kWave + std::ceil(steps / plan.splits) * step);
    if (plan.leaves_partials())
      cost += kReduceLaunch + scale * kPartialSum * partials * tile.size();
    if (plan.cluster > 1) cost += kClusterSum;
    if (cost < least) best = plan, least = cost;
  });
  return best;
}

LinearPlan ChooseKernel(const LinearV2Grad& linear, const Gpu& gpu) {
  if (!CanFuse(linear, gpu)) return {LinearKernel::kUnfused};
  if (linear.input_grad && Max(linear.k, linear.n) <= kNarrowWidth) {
    return PlanNarrow(linear, gpu);
  }
  if (!linear.bias_grad) return {LinearKernel::kUnfused};
  if (linear.m > kMostEpilogueRows) return PlanFastest(linear, gpu);
  return {linear.k * linear.n <= kMostEpilogueWeights ? LinearKernel::kEpilogue
                                                      : LinearKernel::kUnfused};
}

void LayOut(LinearPlan& plan, const LinearV2Grad& linear, const Gpu& gpu, Arena& arena) {
  const bool is_tiled = plan.kernel == LinearKernel::kFusedWgradBias;
  const int64_t tile = kParamTiles[plan.tile].size();
  if (plan.leaves_partials()) {
    const int64_t sums = is_tiled ? plan.split_tiles() * tile : linear.k * linear.n;
    plan.weight_sums = arena.Take<float>(plan.splits * sums);
    plan.bias_sums = arena.Take<float>(plan.bias_rows() * linear.n);
  }
  // A whole tile sums all the rows, and a split one only its share.
  if (is_tiled && CeilDiv(linear.m, plan.whole_tiles > 0 ? 1 : plan.splits) > kLongestSum) {
    plan.carries = arena.Take<BFloat16>(Min(plan.items(), gpu.sm_count) * tile);
  }
}

}  // namespace

LinearPlan Plan(const LinearV2Grad& linear, const Gpu& gpu, Arena& arena) {
  LinearPlan plan = ChooseKernel(linear, gpu);
  LayOut(plan, linear, gpu, arena);
  return plan;
}

Choice Choose(const LinearV2Grad& linear, const Gpu& gpu) {
  Arena arena;
  const LinearPlan plan = Plan(linear, gpu, arena);
  switch (plan.kernel) {
    case LinearKernel::kNarrow:
      return {kNarrowKernel, arena.bytes()};
    case LinearKernel::kFusedWgradBias:
      return {plan.cluster > 1 ? kClusterKernel : kTileKernels[plan.tile],
              Max(arena.bytes(), kGemmWorkspaceBytes)};
    case LinearKernel::kEpilogue:
      return {kEpilogueKernel, kGemmWorkspaceBytes};
    default:
      return ChooseUnfused(linear.input_grad || linear.weight_grad, linear.BiasGrad(), gpu);
  }
}

Choice Choose(const LinearParamGrad& grad, const Gpu& gpu) {
  return ChooseUnfused(true, grad.bias, gpu);
}

}  // namespace paddle_ext::linear
