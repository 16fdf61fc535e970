#include "quantized_gemm/plan.h"

#include <algorithm>
#include <cmath>
#include <deque>

namespace paddle_ext::quantized_gemm {
namespace {

constexpr int64_t kMaxScratchBytes = 47 << 20;
constexpr int kMaxSplits = 16;

std::deque<KernelName> NamesOf(const std::string& name, Mainloop mainloop) {
  std::deque<KernelName> names;
  for (int tile = 0; tile < TileCount(mainloop); ++tile) {
    const int tokens = ShapeOf(mainloop, tile).tokens;
    names.emplace_back("fused, " + name + ", " + std::to_string(tokens) + " tokens");
  }
  return names;
}

const std::deque<KernelName> kMmaKernels = NamesOf("mma.sync", Mainloop::kMma),
                             kWgmmaKernels = NamesOf("wgmma", Mainloop::kWgmma),
                             kGemvKernels = NamesOf("gemv", Mainloop::kGemv);
const KernelName kDirectKernels[] = {KernelName{"fused, direct, 16 channels"},
                                     KernelName{"fused, direct, 32 channels"},
                                     KernelName{"fused, direct, 16 tokens, 16 warps"},
                                     KernelName{"fused, direct, 16 tokens, 8 warps"}};
const KernelName kClusterKernel{"fused, wgmma, split in a cluster"},
    kDequantizeKernel{"dequantize, cuBLASLt"};

// Hopper's mainloops need sm_90a, and fill that GPU's shared memory.
bool IsHopper(const Gpu& gpu) { return gpu.arch == 90; }

// They size their rings of stages so that their blocks fit. The mma.sync mainloop has a fixed ring,
// so on a GPU with little shared memory fewer blocks may be resident than its tile asks for.
int BlocksPerSm(const Plan& plan, const FormatCost& cost, const Gpu& gpu) {
  const TileShape tile = plan.shape();
  if (plan.mainloop != Mainloop::kMma) return tile.blocks_per_sm;
  const int bytes = MmaSharedBytes(tile.tokens, tile.depth, cost.stage_bits);
  return Clamp(gpu.BlocksPerSm(bytes), 1, tile.blocks_per_sm);
}

// Calls `body(plan)` for each tile of a mainloop, with a full wave of blocks and nothing split.
template <typename Body>
void ForEachTile(const Problem& problem, const FormatCost& cost, const Gpu& gpu, Mainloop mainloop,
                 bool dense, Body body) {
  for (Plan plan{mainloop, 0}; plan.tile < TileCount(mainloop); ++plan.tile) {
    if (!IsCompiled(mainloop, plan.tile, cost, dense)) continue;
    plan.tiles_across = CeilDiv(problem.width, kTileWidth);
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

// A model of time in SM cycles. It is a least-squares fit to every plan's time at 760 random sizes
// on an H100, where the plan that it chooses is on average 1% slower than the best.
class CostModel {
 public:
  CostModel(const Problem& problem, const FormatCost& cost, const Gpu& gpu)
      : problem_(problem), cost_(cost), gpu_(gpu) {}

  // For 16 of a tile's depth. The tensor cores' work and the dequantizing overlap in part.
  double Slice(const Plan& plan) const {
    const double tokens = plan.shape().tokens;
    const double dequantize =
        cost_.cycles * (plan.mainloop == Mainloop::kGemv ? kGemvDequantizeShare : 1);
    return std::max(kMmaToken * tokens + kExposedDequantize * dequantize,
                    kExposedMmaToken * tokens + dequantize);
  }

  double WholeTile(const Plan& plan) const {
    const TileShape shape = plan.shape();
    return plan.steps * shape.depth / 16 * Slice(plan) +
           (kEpilogue + kEpilogueToken * shape.tokens) / shape.blocks_per_sm;
  }

  double Fused(const Plan& plan) const {
    const int tokens = plan.shape().tokens, resident = BlocksPerSm(plan, cost_, gpu_);
    double multiplying = 0, others = 0;
    const auto add = [&](int64_t count, int64_t steps, int stores) {
      const int64_t waves = CeilDiv(count, gpu_.sm_count * resident);
      const double on_an_sm =
          resident > 1 && 2 * count <= gpu_.sm_count ? kSparseWaveBlocks : resident;
      multiplying += waves * on_an_sm * steps * plan.shape().depth / 16 * Slice(plan);
      others += waves * stores * (kEpilogue + kEpilogueToken * tokens);
    };
    add(plan.whole_tiles() * plan.cluster, CeilDiv(plan.steps, plan.cluster), 1);
    if (plan.cluster > 1) {
      others += CeilDiv(plan.blocks, gpu_.sm_count) * (kClusterSum + kClusterSumToken * tokens);
    }
    if (plan.shares > 0) {
      const bool straddles = plan.shares % plan.split_tiles != 0;
      add(plan.shares, CeilDiv(plan.split_tiles * plan.steps, plan.shares), 1 + straddles);
      const double slots = plan.shares + straddles * plan.split_tiles;
      others += kReduceLaunch + PerSm(kPartialByte * slots * tokens * kTileWidth * sizeof(float));
    }
    return std::max(multiplying, PerSm(kWeightByte * WeightBytes()) + kTieBreak * multiplying) +
           others;
  }

  double Cublas(bool has_update) const {
    const double weights = 1.0 * problem_.depth * problem_.width;
    const double bytes =
        2 * weights + WeightBytes() + has_update * 2.0 * problem_.m * problem_.width;
    return kCublasLaunch * (1 + has_update) +
           PerSm(kCublasTerm * weights * problem_.m + kPanelByte * bytes);
  }

 private:
  // In a slice, either the tensor cores or the dequantizing set the pace, and part of the other is
  // exposed.
  static constexpr double kMmaToken = 0.915, kExposedMmaToken = 0.723, kExposedDequantize = 0.667;
  static constexpr double kGemvDequantizeShare = 0.5;
  // Blocks that start early land on the first SMs to become free, so they seldom run alone.
  static constexpr double kSparseWaveBlocks = 1.15;
  static constexpr double kEpilogue = 1290, kEpilogueToken = 3.5;
  static constexpr double kClusterSum = 4320, kClusterSumToken = 13;
  static constexpr double kReduceLaunch = 3640, kPartialByte = 0.088;
  // Of a stage's bits, this share is codes and scales that must be read.
  static constexpr double kReadShare = 0.75, kWeightByte = 0.098;
  // Among plans that wait for memory, the one with less to multiply is still a little better.
  static constexpr double kTieBreak = 0.01;
  static constexpr double kCublasLaunch = 5400, kCublasTerm = 5.73e-4, kPanelByte = 0.139;

  double PerSm(double cycles) const { return cycles / gpu_.sm_count; }
  double WeightBytes() const {
    return kReadShare * cost_.stage_bits / 8 * problem_.depth * problem_.width;
  }

  const Problem& problem_;
  const FormatCost& cost_;
  const Gpu& gpu_;
};

// The fused mainloops count in 32 bits, and move rows in 16-byte vectors. cuBLAS needs neither. The
// limits on tokens are estimates: no GPU but Hopper was measured, and that only up to 20,000.
bool MayFuse(const Problem& problem, const Gpu& gpu) {
  constexpr int64_t kMaxSide = 1 << 24, kMostHopperTokens = 32768, kMostMmaTokens = 256;
  return problem.depth > 0 && Max(problem.depth, problem.width) <= kMaxSide &&
         problem.m * problem.width <= kMaxSide << 10 && (problem.depth | problem.width) % 16 == 0 &&
         problem.m <= (IsHopper(gpu) ? kMostHopperTokens : kMostMmaTokens);
}

Mainloop TiledMainloop(const FormatCost& cost, int64_t tokens, bool dense, const Gpu& gpu) {
  if (!IsHopper(gpu)) return Mainloop::kMma;
  const bool is_few = tokens <= cost.gemv_tokens && IsCompiled(Mainloop::kGemv, 0, cost, dense);
  return is_few ? Mainloop::kGemv : Mainloop::kWgmma;
}

// The direct mainloop cannot split the depth among blocks, so a long one needs many channels. With
// more than 8 tokens, each block must also read twice as much of them.
bool SuitsDirect(const Problem& problem, const FormatCost& cost, const Gpu& gpu) {
  struct Limits {
    int longest_depth, fewest_channels_per_sm;
  };
  constexpr Limits kUpTo8Tokens{8192, 4}, kUpTo16Tokens{4096, 24};
  const bool is_few = problem.m <= 8;
  const Limits limits = is_few ? kUpTo8Tokens : kUpTo16Tokens;
  return cost.piece_depth > 0 && !problem.backward && problem.m <= 16 &&
         (is_few || problem.width >= 32) &&
         (problem.depth <= limits.longest_depth ||
          problem.width >= limits.fewest_channels_per_sm * gpu.sm_count);
}

// If there is more than one wave, the second tile for these tokens makes fewer. Teams then shrink
// until each warp has eight steps or more.
Plan PlanDirect(const Problem& problem, const FormatCost& cost, const Gpu& gpu) {
  Plan plan{Mainloop::kDirect, problem.m <= 8 ? 0 : 2};
  const int64_t steps = CeilDiv(problem.depth, 4 * cost.piece_depth);
  const auto fits = [&] {
    const int teams = plan.shape().warps >> plan.team_log2;
    plan.blocks = CeilDiv(problem.width, 16 * DirectFragments(plan.tile) * teams);
    return plan.blocks <= gpu.sm_count * plan.shape().blocks_per_sm;
  };
  plan.team_log2 = std::ilogb(plan.shape().warps);
  if (!fits()) ++plan.tile, plan.team_log2 = std::ilogb(plan.shape().warps);
  while (!fits() && plan.team_log2 > 1 && steps < 8 << plan.team_log2) --plan.team_log2;
  return plan;
}

// The most terms that one accumulator adds up, or kLongestSum if that is more.
int64_t LongestSum(const Plan& plan) {
  const bool is_all_split = plan.whole_tiles() == 0;
  const int64_t steps = is_all_split ? CeilDiv(plan.split_tiles * plan.steps, plan.shares)
                                     : CeilDiv(plan.steps, plan.cluster);
  return Max(steps * plan.shape().depth, kLongestSum);
}

}  // namespace

Plan PlanDense(const Problem& problem, const FormatCost& cost, Cublas cublas, const Gpu& gpu) {
  Plan best{Mainloop::kDequantize};
  if (cublas != Cublas::kCannot && !MayFuse(problem, gpu)) return best;
  if (SuitsDirect(problem, cost, gpu)) return PlanDirect(problem, cost, gpu);
  const CostModel model(problem, cost, gpu);
  const Mainloop mainloop = TiledMainloop(cost, problem.m, true, gpu);
  const bool competes = cublas != Cublas::kCannot && mainloop == Mainloop::kWgmma && problem.m > 64;
  // Accuracy comes before time. cuBLAS is taken to add a whole sum in one accumulator.
  std::pair<int64_t, double> least{INT64_MAX, 0};
  if (competes)
    least = {Max(problem.depth, kLongestSum), model.Cublas(cublas == Cublas::kAfterUpdate)};
  const auto consider = [&](const Plan& plan) {
    const std::pair price{LongestSum(plan), model.Fused(plan)};
    if (price < least) best = plan, least = price;
  };
  ForEachTile(problem, cost, gpu, mainloop, true, [&](const Plan& tiled) {
    ForEachSplit(tiled, consider);
    ForEachCluster(tiled, gpu, consider);
  });
  return best;
}

// The groups' sizes are taken to scatter as they would if each token chose its groups at random.
Plan PlanGrouped(const Problem& problem, const FormatCost& cost, double mean, int64_t most,
                 bool has_dense_tiles, const Gpu& gpu) {
  Plan best{};
  double fewest = INFINITY;
  const CostModel model(problem, cost, gpu);
  const int64_t likely = Min(most, std::ceil(mean + 1.5 * std::sqrt(mean)));
  const Mainloop mainloop = TiledMainloop(cost, has_dense_tiles ? INT32_MAX : likely, false, gpu);
  ForEachTile(problem, cost, gpu, mainloop, has_dense_tiles, [&](const Plan& plan) {
    const double each = has_dense_tiles ? model.WholeTile(plan) : model.Slice(plan);
    double cycles = 0;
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
  const auto& names = plan.mainloop == Mainloop::kMma    ? kMmaKernels
                      : plan.mainloop == Mainloop::kGemv ? kGemvKernels
                                                         : kWgmmaKernels;
  return {names[plan.tile], PartialBytes(plan)};
}

}  // namespace paddle_ext::quantized_gemm
