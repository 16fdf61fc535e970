// The tile for the experts' products. The host does not know their sizes, only the mean.
#include <cmath>

#include "moe/moe.h"

namespace paddle_ext {
namespace {

// The tile that takes the least time if the sizes scatter as those of a random choice would.
template <int kCount>
int FastestTile(double mean, int64_t most, const FusedTile (&tiles)[kCount]) {
  constexpr int kDecodeCycles = 130;
  int best = 0;
  double fewest = INFINITY;
  for (int index = 0; index < kCount; ++index) {
    double cycles = 0;
    for (const double deviations : {-1.5, -0.7, -0.2, 0.2, 0.7, 1.5}) {
      const int64_t rows = Clamp(std::ceil(mean + deviations * std::sqrt(mean)), 1, most);
      cycles += CeilDiv(rows, tiles[index].tokens) * (tiles[index].tokens + kDecodeCycles);
    }
    if (cycles < fewest) best = index, fewest = cycles;
  }
  return best;
}

}  // namespace

ExpertPlan Plan(const ExpertFfn& ffn, const Gpu& gpu, Arena& arena) {
  const auto [counts, experts, rows, capacity] = ffn.owners;
  // A capacity is for the worst case, which seldom comes.
  const double mean = capacity ? capacity / 4.0 : 1.0 * rows / experts;
  const int64_t most = capacity ? capacity : rows;
  ProductPlan plan = gpu.arch == 90
                         ? ProductPlan{ProductKernel::kWgmma, FastestTile(mean, most, kWgmmaTiles)}
                         : ProductPlan{ProductKernel::kMma, FastestTile(mean, most, kMmaTiles)};
  const FusedTile& tile = plan.shape();
  plan.tiles_down =
      capacity ? experts * CeilDiv(capacity, tile.tokens) : rows / tile.tokens + Min(experts, rows);
  plan.splits = 1;
  const auto plan_for = [&](const WintxWeight& weight) {
    plan.tiles_across = CeilDiv(weight.columns, kTileColumns);
    plan.steps = CeilDiv(weight.groups * kWintxGroup, tile.depth);
    return plan;
  };
  return {plan_for(ffn.up_gate), plan_for(ffn.down), arena.Take<int>(1),
          arena.Take<ExpertTile>(plan.tiles_down), arena.Take<uint16_t>(rows * ffn.inner())};
}

Choice Choose(const ExpertFfn& ffn, const Gpu& gpu) {
  Arena arena;
  const char* name = Plan(ffn, gpu, arena).down.shape().name;
  return {name, arena.bytes()};
}

}  // namespace paddle_ext
