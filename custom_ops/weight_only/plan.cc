#include "weight_only/plan.h"

namespace paddle_ext {
namespace {

constexpr int64_t kMaxScratchBytes = 47 << 20;
constexpr int kMaxSplits = 16;

int64_t PartialBytes(const WeightOnlyGemm& gemm, int splits) {
  return splits > 1 ? splits * gemm.m * gemm.width() * sizeof(float) : 0;
}

// A model of a plan's time in SM cycles, fitted on Hopper. Only its ordering of plans matters.
int64_t Cycles(const WeightOnlyGemm& gemm, const Gpu& gpu, const FusedTile& tile,
               const WeightOnlyPlan& plan) {
  const int decode = gemm.weight.bits == 4 ? 48 : 90;
  constexpr int kStartAndStore = 1500, kSecondKernel = 3500, kBytesPerCycle = 1250;
  const int64_t slices = CeilDiv(plan.steps, plan.splits) * tile.depth / 16;
  const int64_t part = slices * (tile.tokens + decode) + kStartAndStore + 12 * tile.tokens;
  const int64_t adding =
      plan.splits > 1 ? kSecondKernel + PartialBytes(gemm, plan.splits) / kBytesPerCycle : 0;
  return CeilDiv(plan.parts(), gpu.sm_count) * part + adding;
}

template <int kCount>
WeightOnlyPlan Fastest(const WeightOnlyGemm& gemm, const Gpu& gpu, WeightOnlyKernel kernel,
                       const FusedTile (&tiles)[kCount]) {
  WeightOnlyPlan best{};
  int64_t fewest = INT64_MAX;
  for (int index = 0; index < kCount; ++index) {
    const FusedTile& tile = tiles[index];
    const int across = CeilDiv(gemm.width(), tile.columns()), down = CeilDiv(gemm.m, tile.tokens);
    const int steps = CeilDiv(gemm.depth(), tile.depth);
    for (int splits = 1;
         splits <= Min(steps, kMaxSplits) && PartialBytes(gemm, splits) <= kMaxScratchBytes;
         ++splits) {
      const WeightOnlyPlan plan{kernel, index, across, down, splits, steps};
      const int64_t cycles = Cycles(gemm, gpu, tile, plan);
      if (cycles < fewest) best = plan, fewest = cycles;
    }
  }
  return best;
}

}  // namespace

WeightOnlyPlan Plan(const WeightOnlyGemm& gemm, const Gpu& gpu) {
  // The fused kernels count in 32 bits, and cuBLAS in 64.
  constexpr int64_t kMaxSide = 1 << 24;
  const bool countable = gemm.depth() > 0 && gemm.depth() <= kMaxSide && gemm.width() <= kMaxSide &&
                         gemm.m <= kMaxSide && gemm.m * gemm.width() <= kMaxSide << 10;
  // Dequantizing costs about as much as multiplying 330 rows. With enough rows that is less than
  // the fused kernels lose to cuBLAS. On Hopper they lose so little that only a single panel wins.
  const bool one_panel_wins =
      gemm.m > (gemm.weight.bits == 4 ? 16384 : 8192) && PanelWidth(gemm) == gemm.width();
  if (countable && gpu.arch == 90 && !one_panel_wins) {
    return Fastest(gemm, gpu, WeightOnlyKernel::kWgmma, kWgmmaTiles);
  }
  if (countable && gemm.m <= 256) return Fastest(gemm, gpu, WeightOnlyKernel::kMma, kMmaTiles);
  return {WeightOnlyKernel::kPanels};
}

int64_t PanelWidth(const WeightOnlyGemm& gemm) {
  const int64_t fits = kMaxScratchBytes / (2 * Max(gemm.depth(), 1));
  if (gemm.width() <= fits) return gemm.width();
  // Equal panels of many cuBLAS tiles, or of whole packed tiles when the weight is very deep.
  const int64_t unit = fits >= 1024 ? 1024 : kTileDepth, widest = Max(fits / unit, 1) * unit;
  return RoundUp(CeilDiv(gemm.width(), CeilDiv(gemm.width(), widest)), unit);
}

Choice Choose(const WeightOnlyGemm& gemm, const Gpu& gpu) {
  const WeightOnlyPlan plan = Plan(gemm, gpu);
  if (plan.kernel == WeightOnlyKernel::kPanels) {
    return {"dequantize, cuBLASLt", kGemmWorkspaceBytes + PanelWidth(gemm) * gemm.depth() * 2};
  }
  const bool mma = plan.kernel == WeightOnlyKernel::kMma;
  return {(mma ? kMmaTiles[plan.tile] : kWgmmaTiles[plan.tile]).name,
          PartialBytes(gemm, plan.splits)};
}

}  // namespace paddle_ext
