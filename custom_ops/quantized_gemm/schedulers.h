// Tile schedulers: which tokens meet which matrix, and which thread block computes what.
//
// A scheduler has, for the host:
//   MakePlan(problem, cost, cublas, gpu)      chooses the mainloop and the tile
//   ForEachMatrix(problem, body)              calls body(matrix, first token, tokens), on the CPU
// and for the fused mainloops:
//   kSplits                                   whether its plans may split tiles along the depth
//   Count(plan)                               the number of work tiles, of which some may be empty
//   At(problem, plan, tokens, index)          one of them, for a tile of this many tokens
#pragma once

#include "common/groups.h"
#include "quantized_gemm/plan.h"

namespace paddle_ext::quantized_gemm {

// What one thread block computes at a time: one tile of sums, over steps [first_step, end_step) of
// the depth. Tokens from end_token on are not the tile's.
struct WorkTile {
  int matrix, token, end_token;
  int across;  // The tile's place along the width.
  int first_step, end_step;
  int slot = -1;          // Where its partial sums go, if it is only part of a tile.
  int first_channel = 0;  // The problem's.
};

// Every token meets the one matrix. The tiles of the last wave may be split (plan.h).
struct Dense {
  static constexpr bool kSplits = true;

  Plan MakePlan(const Problem& problem, const FormatCost& cost, Cublas cublas,
                const Gpu& gpu) const {
    return PlanDense(problem, cost, cublas, gpu);
  }

  template <typename Body>
  void ForEachMatrix(const Problem& problem, Body body) const {
    body(0, 0, problem.m);
  }

  // A share is no longer than a tile, so it has parts of two at most.
  HOST_DEVICE int Count(const Plan& plan) const {
    return plan.whole_tiles() * plan.cluster + (plan.shares > 0 ? 2 * plan.blocks : 0);
  }

  // Neighbouring tiles share their tokens, so the weight stays in L2 and `in` streams through.
  static HOST_DEVICE WorkTile WholeTile(const Problem& problem, const Plan& plan, int tokens,
                                        unsigned index) {
    const int down = index / plan.tiles_across, across = index - down * plan.tiles_across;
    return {0,  down * tokens,        static_cast<int>(problem.m), across, 0, plan.steps,
            -1, problem.first_channel};
  }

  HOST_DEVICE WorkTile At(const Problem& problem, const Plan& plan, int tokens,
                          unsigned index) const {
    if (plan.cluster > 1) {
      const unsigned tile = index / plan.cluster, part = index - tile * plan.cluster;
      WorkTile work = WholeTile(problem, plan, tokens, tile);
      work.first_step = part * plan.steps / plan.cluster;
      work.end_step = (part + 1) * plan.steps / plan.cluster;
      return work;
    }
    const int past_whole = index - plan.whole_tiles();
    if (past_whole < 0) return WholeTile(problem, plan, tokens, index);
    const int second = past_whole >= plan.blocks, share = past_whole - second * plan.blocks;
    if (share >= plan.shares) return {};
    const unsigned begin = plan.FirstStepOf(share), end = plan.FirstStepOf(share + 1);
    const int split = begin / plan.steps + second, start = split * plan.steps;
    WorkTile work = WholeTile(problem, plan, tokens, plan.whole_tiles() + split);
    work.first_step = second ? 0 : begin - start;
    work.end_step = Min(plan.steps, static_cast<int>(end) - start);
    // From one part to the next, the share or the tile goes up, so their sum names each part.
    if (work.end_step - work.first_step < plan.steps) work.slot = share + split;
    return work;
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

  Plan MakePlan(const Problem& problem, const FormatCost& cost, Cublas, const Gpu& gpu,
                bool has_dense_tiles = false) const {
    const auto [counts, count, tokens, capacity] = groups;
    // A capacity is set for the worst case, which seldom comes.
    const double mean = capacity ? capacity / 4.0 : 1.0 * tokens / count;
    Plan plan =
        PlanGrouped(problem, cost, count, mean, capacity ? capacity : tokens, has_dense_tiles, gpu);
    const int each = plan.shape().tokens;
    plan.tiles_down =
        capacity ? count * CeilDiv(capacity, each) : tokens / each + Min(count, tokens);
    plan.blocks = Min(plan.blocks, plan.whole_tiles());
    return plan;
  }

  void TakeList(const Plan& plan, Arena& arena) {
    tile_count = arena.Take<int>(1), tiles = arena.Take<Tile>(plan.tiles_down);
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
    return {tile.matrix, tile.token, tile.end_token, across, 0, plan.steps};
  }
};

// Grouped if it has groups, and otherwise Dense. The choice costs a work tile one branch, and lets
// experts run on a linear layer's kernels instead of on a second set.
struct DenseOrGrouped : Grouped {
  static constexpr bool kSplits = true;

  Plan MakePlan(const Problem& problem, const FormatCost& cost, Cublas cublas,
                const Gpu& gpu) const {
    return groups ? Grouped::MakePlan(problem, cost, cublas, gpu, true)
                  : Dense{}.MakePlan(problem, cost, cublas, gpu);
  }

  template <typename Body>
  void ForEachMatrix(const Problem& problem, Body body) const {
    groups ? Grouped::ForEachMatrix(problem, body) : Dense{}.ForEachMatrix(problem, body);
  }

  HOST_DEVICE int Count(const Plan& plan) const {
    return groups ? Grouped::Count(plan) : Dense{}.Count(plan);
  }

  HOST_DEVICE WorkTile At(const Problem& problem, const Plan& plan, int tokens,
                          unsigned index) const {
    return groups ? Grouped::At(problem, plan, tokens, index)
                  : Dense{}.At(problem, plan, tokens, index);
  }
};

// Fills the scheduler's list for the plan's tile. It also zeroes those rows of the 16-bit
// out[tokens, width] that belong to no group, since no GEMM will write them. If the counts are
// invalid, the list is empty and all of `out` is NaN.
Status LaunchTileList(const Grouped& scheduler, const Plan& plan, void* out, int64_t width,
                      const Queue& queue);

}  // namespace paddle_ext::quantized_gemm
