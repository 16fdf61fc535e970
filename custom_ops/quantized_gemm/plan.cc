#include "quantized_gemm/plan.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "quantized_gemm/cost_model.h"

namespace paddle_ext::quantized_gemm {
namespace {

constexpr int64_t kMaxScratchBytes = 47 << 20;
constexpr int kMaxSplits = 16, kFewestDirectWarps = 3;

std::deque<KernelName> NamesOf(const std::string& name, Mainloop mainloop) {
  std::deque<KernelName> names;
  for (int tile = 0; tile < TileCount(mainloop); ++tile) {
    const TileShape shape = ShapeOf(mainloop, tile);
    const std::string width = shape.is_narrow() ? ", " + std::to_string(shape.width) + " wide" : "";
    names.emplace_back("fused, " + name + ", " + std::to_string(shape.tokens) + " tokens" + width);
  }
  return names;
}

const std::deque<KernelName> kMmaKernels = NamesOf("mma.sync", Mainloop::kMma),
                             kWgmmaKernels = NamesOf("wgmma", Mainloop::kWgmma),
                             kDirectKernels = NamesOf("direct", Mainloop::kDirect);
const KernelName kClusterKernel{"fused, wgmma, split in a cluster"},
    kDequantizeKernel{"dequantize, cuBLASLt"};

// Calls `body(plan)` for each tile of a mainloop, with a full wave of blocks and nothing split.
template <typename Body>
void ForEachTile(const Problem& problem, const FormatCost& cost, const Gpu& gpu, Mainloop mainloop,
                 bool dense, Body body) {
  for (Plan plan{mainloop, 0}; plan.tile < TileCount(mainloop); ++plan.tile) {
    if (!IsCompiled(mainloop, plan.tile, cost, dense)) continue;
    plan.tiles_across = CeilDiv(problem.width, plan.shape().width);
    plan.tiles_down = CeilDiv(problem.m, plan.shape().tokens);
    plan.steps = CeilDiv(problem.depth, plan.shape().depth);
    plan.blocks = gpu.sm_count * BlocksPerSm(plan, cost, gpu);
    body(plan);
  }
}

int64_t PartialBytes(const Plan& plan) {
  const int64_t slots = plan.shares + plan.split_tiles;
  return slots * plan.shape().tokens * kTileWidth * sizeof(float);
}

// Calls `body(plan)` for each way to run the last wave: as it is, with each tile cut into equal
// parts, or cut into a share for every block.
template <typename Body>
void ForEachSplit(Plan plan, Body body) {
  const int wave = plan.blocks, tiles = plan.whole_tiles(), last_wave = tiles % wave;
  const auto visit = [&](int shares) {
    plan.split_tiles = shares > 0 ? last_wave : 0, plan.shares = shares;
    plan.blocks = Min(wave, plan.whole_tiles() + shares);
    const bool is_countable = int64_t{last_wave} * plan.steps * shares < INT32_MAX;
    if (is_countable && PartialBytes(plan) <= kMaxScratchBytes) body(plan);
  };
  const int most = Min(wave, last_wave * Min(plan.steps, kMaxSplits));
  // A narrow tile is never split. On Hopper its sums pass through the ring, so it must be the last.
  if (plan.shape().is_narrow()) {
    if (tiles <= wave || plan.mainloop == Mainloop::kMma) visit(0);
    return;
  }
  visit(0);
  for (int shares = 2 * last_wave; shares > 0 && shares < most; shares += last_wave) visit(shares);
  if (most > last_wave) visit(most);
}

// A cluster lies within one GPC. Of each 18 SMs, one GPC with 16 can be counted on; and pairs of
// SMs always fit.
int ResidentClusters(int cluster, const Gpu& gpu) {
  return cluster == 2 ? gpu.sm_count / 2 : gpu.sm_count / 18 * (16 / cluster);
}

// Calls `body(plan)` for each size of cluster with which all the tiles run at once, or which is
// needed to keep the sums short.
template <typename Body>
void ForEachCluster(Plan plan, const Gpu& gpu, Body body) {
  if (!CanCluster(plan.mainloop, plan.shape())) return;
  for (plan.cluster = 2; plan.cluster <= Min(kLargestCluster, plan.steps); ++plan.cluster) {
    const bool is_needed = plan.steps * plan.shape().depth > (plan.cluster - 1) * kLongestSum;
    if (plan.whole_tiles() > ResidentClusters(plan.cluster, gpu) && !is_needed) return;
    plan.blocks = plan.whole_tiles() * plan.cluster;
    body(plan);
  }
}

// The fused mainloops count in 32 bits, and move rows in 16-byte vectors. cuBLAS needs neither. The
// limit on tokens is an estimate: the measurements end at 20,000.
bool MayFuse(const Problem& problem) {
  constexpr int64_t kMaxSide = 1 << 24, kMostTokens = 32768;
  return problem.depth > 0 && Max(problem.depth, problem.width) <= kMaxSide &&
         problem.m * problem.width <= kMaxSide << 10 && (problem.depth | problem.width) % 16 == 0 &&
         problem.m <= kMostTokens;
}

Mainloop TiledMainloop(const Gpu& gpu) { return IsHopper(gpu) ? Mainloop::kWgmma : Mainloop::kMma; }

// The direct mainloop cannot split the depth among blocks, so a long one needs many channels. With
// more than 8 tokens, each block must also read twice as much of them. A format with levels takes
// it regardless, so that the rule for when its weights are rounded stays simple.
bool SuitsDirect(const Problem& problem, const FormatCost& cost, const Gpu& gpu) {
  struct Limits {
    int longest_depth, fewest_channels_per_sm;
  };
  constexpr Limits kUpTo8Tokens{8192, 4}, kUpTo16Tokens{4096, 16};
  const bool is_few = problem.m <= 8;
  const Limits limits = is_few ? kUpTo8Tokens : kUpTo16Tokens;
  if (cost.step_depth == 0 || problem.m > 16) return false;
  if (cost.has_levels) return problem.width >= 32;
  // Sixteen tokens of int4 keep mma.sync busy, so on a large weight wgmma pays for its longer
  // start.
  constexpr int64_t kMostWeightsPerSm = 2'400'000;
  const bool is_large = problem.depth * problem.width > kMostWeightsPerSm * gpu.sm_count;
  if (!is_few && cost.step_depth > kChunk && is_large && IsHopper(gpu)) return false;
  return (is_few || problem.width >= 32) && problem.depth <= kFewestDirectWarps * kLongestSum &&
         (problem.depth <= limits.longest_depth ||
          problem.width >= limits.fewest_channels_per_sm * gpu.sm_count);
}

// A wider tile reads the tokens less often, and a narrower one shares the work more evenly.
int DirectWidth(const Problem& problem, const FormatCost& cost, const Gpu& gpu) {
  constexpr int kMostChannelsInNarrowTiles = 160;
  const int widest = WidestDirectTile(cost), narrow = widest / 2;
  const int64_t on_an_sm = CeilDiv(problem.width, gpu.sm_count);
  if (cost.has_levels) return on_an_sm > narrow && problem.width >= widest ? widest : narrow;
  return problem.m > 8 || on_an_sm > kMostChannelsInNarrowTiles ? widest : narrow;
}

// Blocks that start early crowd onto the SMs that become free first. So they get as many warps as
// let each SM hold just its share of them. Where no number does, several waves even things out.
Plan PlanDirect(const Problem& problem, const FormatCost& cost, int tokens, int width,
                int64_t matrices, const Gpu& gpu) {
  constexpr int64_t kPrefetchedWeightsPerSm = 48 << 10;
  constexpr int kBlocksPerSpareBlock = 6;  // A snug SM has room for one more in so many.
  // In several waves, a block gets few warps unless it has room for twice kManyWarps. So does one
  // that decodes levels, on an SM whose share is more than kMostShareWithManyWarps blocks.
  constexpr int kFewWarps = 4, kManyWarps = 8, kMostShareWithManyWarps = 6;
  Plan plan{Mainloop::kDirect, 0};
  while (plan.shape().tokens != tokens || plan.shape().width != width) ++plan.tile;
  plan.blocks = plan.tiles_across = CeilDiv(problem.width, width), plan.tiles_down = 1;

  const DirectLimits limits = DirectLimitsOf(plan.shape(), cost);
  const int most = limits.warps, room = most * limits.blocks_per_sm;
  const int64_t share = Max(CeilDiv(plan.tiles_across * matrices, gpu.sm_count), 1);
  const int unit = cost.has_levels ? 2 : 1, warps = Min(room / share, most) / unit * unit;
  const bool is_snug = warps >= kFewestDirectWarps &&
                       (share == 1 || room / warps <= share + share / kBlocksPerSpareBlock);
  const int64_t steps = RoundUp(CeilDiv(Max(problem.depth, 1), cost.step_depth), unit);
  const int otherwise =
      most < 2 * kManyWarps || (cost.has_levels && share > kMostShareWithManyWarps) ? kFewWarps
                                                                                    : kManyWarps;
  plan.warps = Min(is_snug ? warps : otherwise, steps);
  const int64_t ahead = CeilDiv(kPrefetchedWeightsPerSm * gpu.sm_count, Max(problem.width, 1));
  plan.prefetched_depth = Min(RoundUp(ahead, kChunk), problem.depth);
  return plan;
}

// The most terms that one accumulator adds up, or kLongestSum if that is more.
int64_t LongestSum(const Plan& plan) {
  const bool is_all_split = plan.whole_tiles() == 0;
  const int64_t steps = is_all_split ? plan.steps_in_share() : CeilDiv(plan.steps, plan.cluster);
  return Max(steps * plan.shape().depth, kLongestSum);
}

}  // namespace

Plan PlanDense(const Problem& problem, const FormatCost& cost, Cublas cublas, const Gpu& gpu) {
  Plan best{Mainloop::kDequantize};
  if (cublas != Cublas::kCannot && !MayFuse(problem)) return best;
  if (SuitsDirect(problem, cost, gpu)) {
    return PlanDirect(problem, cost, RoundUp(Max(problem.m, 1), 8), DirectWidth(problem, cost, gpu),
                      1, gpu);
  }
  const CostModel model(problem, cost, gpu);
  constexpr int64_t kMostTokensAlwaysFused = 64;
  const bool competes = cublas != Cublas::kCannot && problem.m > kMostTokensAlwaysFused;
  // Accuracy comes before time. cuBLAS is taken to add a whole sum in one accumulator.
  std::pair<int64_t, double> least{INT64_MAX, 0};
  if (competes)
    least = {Max(problem.depth, kLongestSum), model.Cublas(cublas == Cublas::kAfterUpdate)};
  const auto consider = [&](const Plan& plan) {
    const std::pair price{LongestSum(plan), model.Fused(plan)};
    if (price < least) best = plan, least = price;
  };
  ForEachTile(problem, cost, gpu, TiledMainloop(gpu), true, [&](const Plan& tiled) {
    ForEachSplit(tiled, consider);
    ForEachCluster(tiled, gpu, consider);
  });
  return best;
}

// The groups' sizes are taken to scatter as they would if each token chose its groups at random.
// With very few tokens in each, they take the direct mainloop; levels gain from it for longer.
Plan PlanGrouped(const Problem& problem, const FormatCost& cost, int64_t groups, double mean,
                 int64_t most, bool has_dense_tiles, const Gpu& gpu) {
  constexpr int kMostDirectMean = 1, kMostDirectMeanOfLevels = 4;
  if (!has_dense_tiles && cost.step_depth > 0 &&
      mean <= (cost.has_levels ? kMostDirectMeanOfLevels : kMostDirectMean)) {
    constexpr int kMostBlocksPerSm = 32;
    const int64_t busy = std::ceil(groups * -std::expm1(-mean));
    Plan plan = PlanDirect(problem, cost, 8, WidestDirectTile(cost), busy, gpu);
    plan.blocks = Max(plan.blocks, kMostBlocksPerSm * gpu.sm_count);
    return plan;
  }
  Plan best{};
  double fewest = INFINITY;
  const CostModel model(problem, cost, gpu);
  ForEachTile(problem, cost, gpu, TiledMainloop(gpu), has_dense_tiles, [&](const Plan& plan) {
    if (plan.shape().is_narrow()) return;
    const double each = has_dense_tiles ? model.WholeTile(plan) : model.Slice(plan);
    double cycles = 0;
    // About the means of the six equally likely parts of a normal distribution.
    for (const double deviations : {-1.5, -0.7, -0.2, 0.2, 0.7, 1.5}) {
      const int64_t size = Clamp(std::ceil(mean + deviations * std::sqrt(mean)), 1, most);
      cycles += CeilDiv(size, plan.shape().tokens) * each;
    }
    if (cycles < fewest) best = plan, fewest = cycles;
  });
  return best;
}

int64_t PanelWidth(const Problem& problem, const Gpu& gpu) {
  const int64_t fits = kMaxScratchBytes / (2 * Max(problem.depth, 1));
  if (problem.width <= fits) return problem.width;
  // Take the widest of the panels that need the fewest waves of cuBLAS's 256 x 128 tiles in all.
  const auto waves = [&](int64_t width) {
    return CeilDiv(CeilDiv(problem.m, 256) * CeilDiv(width, 128), gpu.sm_count);
  };
  int64_t best = Max(fits / kChunk, 1) * kChunk, fewest = INT64_MAX;
  for (int64_t width = fits / 256 * 256; width > fits / 2; width -= 256) {
    const int64_t total = problem.width / width * waves(width) + waves(problem.width % width);
    if (total < fewest) best = width, fewest = total;
  }
  return best;
}

Choice Choose(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  if (plan.mainloop == Mainloop::kDequantize) {
    return {kDequantizeKernel, kGemmWorkspaceBytes + PanelWidth(problem, gpu) * problem.depth * 2};
  }
  if (plan.mainloop == Mainloop::kDirect) return {kDirectKernels[plan.tile]};
  if (plan.cluster > 1) return {kClusterKernel};
  const auto& names = plan.mainloop == Mainloop::kMma ? kMmaKernels : kWgmmaKernels;
  return {names[plan.tile], PartialBytes(plan)};
}

}  // namespace paddle_ext::quantized_gemm
