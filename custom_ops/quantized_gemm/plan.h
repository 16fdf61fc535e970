// The mainloops and tiles that a quantized GEMM can run on a GPU, and a plan that names one of
// each.
#pragma once

#include "quantized_gemm/problem.h"

namespace paddle_ext::quantized_gemm {

// The fused mainloops dequantize in registers. The other one dequantizes panels of the weight into
// the workspace, and multiplies them with cuBLAS.
enum class Mainloop { kDequantize, kMma, kWgmma };

// A thread block of a fused mainloop computes `tokens` by kTileWidth sums, `depth` at a step.
struct TileShape {
  int tokens, depth, warps, blocks_per_sm;
};

inline constexpr int kTileWidth = 128;
inline constexpr TileShape kMmaTiles[] = {{16, 128, 8, 2}, {64, 64, 4, 2}};
inline constexpr TileShape kWgmmaTiles[] = {{16, 128, 8, 2},  {32, 128, 8, 2}, {64, 128, 8, 1},
                                            {128, 128, 8, 1}, {176, 64, 8, 1}, {256, 64, 8, 1}};

inline constexpr int kMmaStages = 4;

// What the planner needs to know of a format. The times are SM cycles on Hopper.
struct FormatCost {
  int stage_bits;      // Shared memory for each weight of a stage, with scales and padding.
  int cycles;          // To dequantize 16 of a tile's depth.
  int lone_cycles;     // The same for a block that was meant to share its SM, and does not.
  int64_t fused_rows;  // With more tokens than this, cuBLAS on dequantized panels is faster.
};

// An upper bound on the shared memory of one block of the mma.sync mainloop, which asserts it.
constexpr int MmaSharedBytes(int tokens, int depth, int stage_bits) {
  return kMmaStages * depth * (2 * tokens + kTileWidth * stage_bits / 8);
}

// A fused mainloop's work is tiles_across by tiles_down tiles. With split-K, each tile's `steps`
// are shared among `splits` blocks.
struct Plan {
  Mainloop mainloop;
  int tile;  // An index into that mainloop's tile shapes.
  int tiles_across, tiles_down, splits, steps;

  HOST_DEVICE int work_tiles() const { return tiles_across * tiles_down * splits; }
  const TileShape& shape() const {
    return mainloop == Mainloop::kMma ? kMmaTiles[tile] : kWgmmaTiles[tile];
  }
};

// The fastest plan for one matrix.
Plan PlanDense(const Problem& problem, const FormatCost& cost, bool must_fuse, const Gpu& gpu);

// The fastest tile for groups of tokens whose sizes only the GPU knows. They have this mean, and
// none is larger than `most`. The caller fills in tiles_down.
Plan PlanGrouped(const Problem& problem, const FormatCost& cost, double mean, int64_t most,
                 const Gpu& gpu);

Choice Choose(const Problem& problem, const Plan& plan, const Gpu& gpu);

// How much of the width each panel of Mainloop::kDequantize covers.
int64_t PanelWidth(const Problem& problem, const Gpu& gpu);

}  // namespace paddle_ext::quantized_gemm
