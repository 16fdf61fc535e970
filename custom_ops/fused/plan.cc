#include "fused/plan.h"

namespace paddle_ext {
namespace {

constexpr int64_t kMaxScratchBytes = 47 << 20;
constexpr int kMaxSplits = 16;

int64_t PartialBytes(const Product& product, int splits) {
  return splits > 1 ? splits * product.m * product.width * sizeof(float) : 0;
}

// A model of a plan's time in SM cycles, fitted on Hopper. Only its ordering of plans matters.
int64_t Cycles(const Product& product, const DecodeCost& cost, const Gpu& gpu,
               const ProductPlan& plan) {
  constexpr int kStartAndStore = 1500, kSecondKernel = 3500, kBytesPerCycle = 1250;
  const FusedTile& tile = plan.shape();
  const int64_t slices = CeilDiv(plan.steps, plan.splits) * tile.depth / 16;
  const int64_t part = slices * (tile.tokens + cost.cycles) + kStartAndStore + 12 * tile.tokens;
  const int64_t per_sm = CeilDiv(plan.parts(), gpu.sm_count);
  const int64_t alone = per_sm % tile.blocks_per_sm * slices * (cost.lone_cycles - cost.cycles);
  const int64_t adding =
      plan.splits > 1 ? kSecondKernel + PartialBytes(product, plan.splits) / kBytesPerCycle : 0;
  return per_sm * part + alone + adding;
}

template <int kCount>
ProductPlan Fastest(const Product& product, const DecodeCost& cost, const Gpu& gpu,
                    ProductKernel kernel, const FusedTile (&tiles)[kCount]) {
  ProductPlan best{};
  int64_t fewest = INT64_MAX;
  for (int index = 0; index < kCount; ++index) {
    const FusedTile& tile = tiles[index];
    const int across = CeilDiv(product.width, kTileColumns), down = CeilDiv(product.m, tile.tokens);
    const int steps = CeilDiv(product.depth, tile.depth);
    for (int splits = 1;
         splits <= Min(steps, kMaxSplits) && PartialBytes(product, splits) <= kMaxScratchBytes;
         ++splits) {
      const ProductPlan plan{kernel, index, across, down, splits, steps};
      const int64_t cycles = Cycles(product, cost, gpu, plan);
      if (cycles < fewest) best = plan, fewest = cycles;
    }
  }
  return best;
}

}  // namespace

ProductPlan Plan(const Product& product, const DecodeCost& cost, const Gpu& gpu) {
  // The fused kernels count in 32 bits, and move rows in 16-byte vectors. cuBLAS needs neither.
  constexpr int64_t kMaxSide = 1 << 24;
  const bool fits =
      product.depth > 0 && Max(Max(product.depth, product.width), product.m) <= kMaxSide &&
      product.m * product.width <= kMaxSide << 10 && (product.depth | product.width) % 16 == 0;
  // Decoding into panels costs about as much as multiplying 330 rows. With enough rows that is less
  // than the fused kernels lose to cuBLAS.
  if (fits && gpu.arch == 90 && product.m <= cost.fused_rows) {
    return Fastest(product, cost, gpu, ProductKernel::kWgmma, kWgmmaTiles);
  }
  if (fits && product.m <= 256) return Fastest(product, cost, gpu, ProductKernel::kMma, kMmaTiles);
  return {ProductKernel::kPanels};
}

int64_t PanelWidth(const Product& product, const Gpu& gpu) {
  const int64_t fits = kMaxScratchBytes / (2 * Max(product.depth, 1));
  if (product.width <= fits) return product.width;
  // The widest of the panels that take the fewest waves of cuBLAS's 256 x 128 tiles in all.
  const auto waves = [&](int64_t width) {
    return CeilDiv(CeilDiv(product.m, 256) * CeilDiv(width, 128), gpu.sm_count);
  };
  int64_t best = Max(fits / kChunk, 1) * kChunk, fewest = INT64_MAX;
  for (int64_t width = fits / 256 * 256; width > fits / 2; width -= 256) {
    const int64_t total = product.width / width * waves(width) + waves(product.width % width);
    if (total < fewest) best = width, fewest = total;
  }
  return best;
}

Choice Choose(const Product& product, const ProductPlan& plan, const Gpu& gpu) {
  if (plan.kernel != ProductKernel::kPanels) {
    return {plan.shape().name, PartialBytes(product, plan.splits)};
  }
  return {"dequantize, cuBLASLt",
          kGemmWorkspaceBytes + PanelWidth(product, gpu) * product.depth * 2};
}

}  // namespace paddle_ext
