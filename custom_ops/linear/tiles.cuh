// Which part of the weight's gradient a work item of LinearKernel::kFusedWgradBias computes.
//
// Thread blocks that run side by side should read the same boxes, since L2 then serves them faster.
// So the tiles are numbered down bands of eight rows of tiles, and the split tiles in
// the order of their splits.
#pragma once

#include "linear/plan.h"

namespace paddle_ext::linear {

// A tile's position in the weight's own layout, counted in tiles.
struct TilePosition {
  int down, across;

  DEVICE TilePosition(const LinearV2Grad& linear, const LinearPlan& plan, int tile) {
    constexpr int kBand = 8;
    const int rows = linear.transpose_weight ? plan.tiles_n : plan.tiles_k;
    const int columns = linear.transpose_weight ? plan.tiles_k : plan.tiles_n;
    const int top = tile / (kBand * columns) * kBand, height = min(kBand, rows - top);
    down = top + (tile - top * columns) % height;
    across = (tile - top * columns) / height;
  }
};

// One split of one tile. It takes every `splits`-th step of 64 rows, from step `split` on.
struct Item : TilePosition {
  int split, splits;
  int partial;  // For a split tile, the place of its sums among the tiles of plan.weight_sums.

  static DEVICE Item At(const LinearV2Grad& linear, const LinearPlan& plan, int index) {
    const int position = index - plan.whole_tiles, tiles = plan.split_tiles();
    if (position < 0) return {{linear, plan, index}, 0, 1};
    if (plan.cluster == 2) return {{linear, plan, index / 2}, index % 2, 2};
    return {{linear, plan, plan.whole_tiles + position % tiles},
            position / tiles,
            plan.splits,
            position};
  }
};

}  // namespace paddle_ext::linear
