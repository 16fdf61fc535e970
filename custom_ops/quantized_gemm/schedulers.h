// Tile schedulers: which tokens meet which matrix, and which thread block computes what.
//
// A scheduler has, for the host:
//   MakePlan(problem, cost, must_fuse, gpu)   chooses the mainloop and the tile
//   ForEachMatrix(problem, body)              calls body(matrix, first token, tokens), on the CPU
// and for the fused mainloops:
//   kSplits                                   whether its plans may use split-K
//   Count(plan)                               the number of work tiles
//   At(problem, plan, tokens, index)          one of them, for a tile of this many tokens
#pragma once

#include "quantized_gemm/plan.h"

namespace paddle_ext::quantized_gemm {

// What one thread block computes at a time: one tile of sums, over steps [first_step, end_step) of
// the depth. Tokens from end_token on are not the tile's.
struct WorkTile {
  int matrix, token, end_token;
  int across;  // The tile's place along the width.
  int split, first_step, end_step;
};

// Every token meets the one matrix. With few tiles, the depth is split as well.
struct Dense {
  static constexpr bool kSplits = true;

  Plan MakePlan(const Problem& problem, const FormatCost& cost, bool must_fuse,
                const Gpu& gpu) const {
    return PlanDense(problem, cost, must_fuse, gpu);
  }

  template <typename Body>
  void ForEachMatrix(const Problem& problem, Body body) const {
    body(0, 0, problem.m);
  }

  HOST_DEVICE int Count(const Plan& plan) const { return plan.work_tiles(); }

  // Neighbouring work tiles share their tokens, so the weight stays in L2 and `in` streams through.
  HOST_DEVICE WorkTile At(const Problem& problem, const Plan& plan, int tokens,
                          unsigned index) const {
    const int across = index % plan.tiles_across, rest = index / plan.tiles_across;
    const int split = rest % plan.splits;
    return {0,     rest / plan.splits * tokens,      static_cast<int>(problem.m),           across,
            split, plan.steps * split / plan.splits, plan.steps * (split + 1) / plan.splits};
  }
};

// Which tokens belong to which matrix of a stack. `counts` is in the device's memory.
struct TokenGroups {
  const int64_t* counts;
  int64_t groups, tokens;
  // With a capacity, group g has counts[g] tokens from g * capacity on. With 0, its tokens end at
  // counts[g], and start where those of the group before end.
  int64_t capacity;

  HOST_DEVICE int64_t First(int64_t g) const {
    return capacity ? g * capacity : g ? counts[g - 1] : 0;
  }
  HOST_DEVICE int64_t Size(int64_t g) const { return capacity ? counts[g] : counts[g] - First(g); }
  HOST_DEVICE bool IsValid(int64_t g) const {
    return counts[g] >= (capacity ? 0 : First(g)) && counts[g] <= (capacity ? capacity : tokens);
  }
  HOST_DEVICE bool IsOwned(int64_t token) const {
    return capacity ? token % capacity < counts[token / capacity] : token < counts[groups - 1];
  }
};

// Each group of tokens meets its own matrix. The host never reads the groups' sizes, which would
// make it wait for the GPU. Instead LaunchTileList writes a list of the tiles on the GPU, and any
// number of GEMMs with the same tile can then use that list.
struct Grouped {
  static constexpr bool kSplits = false;

  struct Tile {
    int matrix, token, end_token;
  };

  TokenGroups groups;
  int* tile_count = nullptr;
  Tile* tiles = nullptr;  // Room for the plan's tiles_down, which is an upper bound.

  Plan MakePlan(const Problem& problem, const FormatCost& cost, bool, const Gpu& gpu) const {
    const auto [counts, count, tokens, capacity] = groups;
    // A capacity is set for the worst case, which seldom comes.
    const double mean = capacity ? capacity / 4.0 : 1.0 * tokens / count;
    Plan plan = PlanGrouped(problem, cost, mean, capacity ? capacity : tokens, gpu);
    const int each = plan.shape().tokens;
    plan.tiles_down =
        capacity ? count * CeilDiv(capacity, each) : tokens / each + Min(count, tokens);
    return plan;
  }

  template <typename Body>
  void ForEachMatrix(const Problem&, Body body) const {
    for (int64_t g = 0; g < groups.groups; ++g) {
      if (groups.Size(g) > 0) body(g, groups.First(g), groups.Size(g));
    }
  }

  HOST_DEVICE int Count(const Plan& plan) const { return *tile_count * plan.tiles_across; }

  HOST_DEVICE WorkTile At(const Problem&, const Plan& plan, int, unsigned index) const {
    const Tile tile = tiles[index / plan.tiles_across];
    const int across = index % plan.tiles_across;
    return {tile.matrix, tile.token, tile.end_token, across, 0, 0, plan.steps};
  }
};

// Fills the scheduler's list for the plan's tile. It also zeroes those rows of the 16-bit
// out[tokens, width] that belong to no group, since no GEMM will write them. If the counts are
// invalid, the list is empty and all of `out` is NaN.
Status LaunchTileList(const Grouped& scheduler, const Plan& plan, void* out, int64_t width,
                      const Queue& queue);

}  // namespace paddle_ext::quantized_gemm
