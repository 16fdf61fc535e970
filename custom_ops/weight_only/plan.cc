#include "weight_only/plan.h"

#include "common/tune.h"

namespace paddle_ext {
namespace {

constexpr int64_t kMaxScratchBytes = 47 << 20;

int64_t PartialBytes(const WeightOnlyGemm& gemm, int splits) {
  return splits > 1 ? splits * gemm.m * gemm.width() * sizeof(float) : 0;
}

WeightOnlyPlan Fused(const WeightOnlyGemm& gemm, const Gpu& gpu, WeightOnlyKernel kernel, int index) {
  const FusedTile tile = kernel == WeightOnlyKernel::kMma ? kMmaTiles[index] : kWgmmaTiles[index];
  const int across = CeilDiv(gemm.width(), tile.columns()), down = CeilDiv(gemm.m, tile.tokens);
  const int steps = CeilDiv(gemm.depth(), tile.depth);
  const int splits = Clamp(Tune("WS", Tune("WO", tile.blocks_per_sm) * gpu.sm_count / (across * down)), 1, Min(steps / 4, 16));
  return {kernel, index, across, down, splits, steps, Tune("WM", 1)};
}

}  // namespace

WeightOnlyPlan Plan(const WeightOnlyGemm& gemm, const Gpu& gpu) {
  const int k = Tune("WK", gpu.arch == 90 ? 2 : 1);
  if (gemm.depth() == 0 || k == 0) return {WeightOnlyKernel::kPanels};
  if (k == 1) return Fused(gemm, gpu, WeightOnlyKernel::kMma, gemm.m > 16);
  return Fused(gemm, gpu, WeightOnlyKernel::kWgmma, Tune("WT", gemm.m <= 16 ? 0 : gemm.m <= 32 ? 1 : gemm.m <= 64 ? 2 : gemm.m <= 128 ? 3 : 5));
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
  return {plan.kernel == WeightOnlyKernel::kMma ? "fused, mma.sync" : "fused, wgmma",
          PartialBytes(gemm, plan.splits)};
}

}  // namespace paddle_ext
