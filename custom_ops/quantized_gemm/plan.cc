#include "quantized_gemm/plan.h"

#include <cmath>
#include <deque>

namespace paddle_ext::quantized_gemm {
namespace {

constexpr int64_t kMaxScratchBytes = 47 << 20;
constexpr int kMaxSplits = 16;

template <int kCount>
std::deque<KernelName> NamesOf(const std::string& mainloop, const TileShape (&tiles)[kCount]) {
  std::deque<KernelName> names;
  for (const TileShape& tile : tiles) {
    names.emplace_back("fused, " + mainloop + ", " + std::to_string(tile.tokens) + " tokens");
  }
  return names;
}

const std::deque<KernelName> kMmaKernels = NamesOf("mma.sync", kMmaTiles),
                             kWgmmaKernels = NamesOf("wgmma", kWgmmaTiles);
const KernelName kDequantizeKernel{"dequantize, cuBLASLt"};

// Calls `body(plan)` for each tile of the GPU's fused mainloop, without split-K.
template <typename Body>
void ForEachTile(const Problem& problem, Mainloop mainloop, Body body) {
  const int count = mainloop == Mainloop::kMma ? std::size(kMmaTiles) : std::size(kWgmmaTiles);
  for (Plan plan{mainloop, 0}; plan.tile < count; ++plan.tile) {
    plan.tiles_across = CeilDiv(problem.width, kTileWidth);
    plan.tiles_down = CeilDiv(problem.m, plan.shape().tokens);
    plan.splits = 1;
    plan.steps = CeilDiv(problem.depth, plan.shape().depth);
    body(plan);
  }
}

// The wgmma mainloop sizes its ring of stages so that its blocks fit. The mma.sync one has a fixed
// ring, so on a GPU with little shared memory fewer blocks may be resident than its tile asks for.
int ResidentBlocks(const Plan& plan, const FormatCost& cost, const Gpu& gpu) {
  const TileShape& tile = plan.shape();
  if (plan.mainloop == Mainloop::kWgmma) return tile.blocks_per_sm;
  const int bytes = MmaSharedBytes(tile.tokens, tile.depth, cost.stage_bits);
  return Min(tile.blocks_per_sm, gpu.BlocksPerSm(bytes));
}

int64_t PartialBytes(const Problem& problem, int splits) {
  return splits > 1 ? splits * problem.m * problem.width * sizeof(float) : 0;
}

// A model of a plan's time in SM cycles, fitted on Hopper. Only the order that it gives matters.
int64_t Cycles(const Problem& problem, const FormatCost& cost, const Gpu& gpu, const Plan& plan) {
  constexpr int kStartAndStore = 1500, kSecondKernel = 3500, kBytesPerCycle = 1250;
  const TileShape& tile = plan.shape();
  const int64_t slices = CeilDiv(plan.steps, plan.splits) * tile.depth / 16;
  const int64_t one_tile = slices * (tile.tokens + cost.cycles) + kStartAndStore + 12 * tile.tokens;
  const int64_t per_sm = CeilDiv(plan.work_tiles(), gpu.sm_count);
  const bool can_share = ResidentBlocks(plan, cost, gpu) == tile.blocks_per_sm;
  const int64_t lone_tiles = can_share ? per_sm % tile.blocks_per_sm : per_sm;
  const int64_t reduction =
      plan.splits > 1 ? kSecondKernel + PartialBytes(problem, plan.splits) / kBytesPerCycle : 0;
  return per_sm * one_tile + lone_tiles * slices * (cost.lone_cycles - cost.cycles) + reduction;
}

// The wgmma mainloop needs sm_90a, and fills that GPU's shared memory.
Mainloop FusedMainloop(const Gpu& gpu) {
  return gpu.arch == 90 ? Mainloop::kWgmma : Mainloop::kMma;
}

bool ShouldFuse(const Problem& problem, const FormatCost& cost, const Gpu& gpu) {
  // The fused mainloops count in 32 bits, and move rows in 16-byte vectors. cuBLAS needs neither.
  constexpr int64_t kMaxSide = 1 << 24;
  const bool fits =
      problem.depth > 0 && Max(Max(problem.depth, problem.width), problem.m) <= kMaxSide &&
      problem.m * problem.width <= kMaxSide << 10 && (problem.depth | problem.width) % 16 == 0;
  // Dequantizing into panels costs about as much as multiplying 330 tokens. With enough tokens that
  // is less than a fused mainloop loses to cuBLAS.
  return fits && problem.m <= (FusedMainloop(gpu) == Mainloop::kWgmma ? cost.fused_rows : 256);
}

}  // namespace

Plan PlanDense(const Problem& problem, const FormatCost& cost, bool must_fuse, const Gpu& gpu) {
  if (!must_fuse && !ShouldFuse(problem, cost, gpu)) return {Mainloop::kDequantize};
  Plan best{};
  int64_t fewest = INT64_MAX;
  ForEachTile(problem, FusedMainloop(gpu), [&](Plan plan) {
    for (; plan.splits <= Min(plan.steps, kMaxSplits) &&
           PartialBytes(problem, plan.splits) <= kMaxScratchBytes;
         ++plan.splits) {
      const int64_t cycles = Cycles(problem, cost, gpu, plan);
      if (cycles < fewest) best = plan, fewest = cycles;
    }
  });
  return best;
}

// The groups' sizes are taken to scatter as they would if each token chose its groups at random.
Plan PlanGrouped(const Problem& problem, const FormatCost& cost, double mean, int64_t most,
                 const Gpu& gpu) {
  Plan best{};
  int64_t fewest = INT64_MAX;
  ForEachTile(problem, FusedMainloop(gpu), [&](const Plan& plan) {
    const int tokens = plan.shape().tokens;
    int64_t cycles = 0;
    for (const double deviations : {-1.5, -0.7, -0.2, 0.2, 0.7, 1.5}) {
      const int64_t size = Clamp(std::ceil(mean + deviations * std::sqrt(mean)), 1, most);
      cycles += CeilDiv(size, tokens) * (tokens + cost.lone_cycles);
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
  return {(plan.mainloop == Mainloop::kMma ? kMmaKernels : kWgmmaKernels)[plan.tile],
          PartialBytes(problem, plan.splits)};
}

}  // namespace paddle_ext::quantized_gemm
