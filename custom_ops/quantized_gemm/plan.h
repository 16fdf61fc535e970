// The mainloops and tiles that a quantized GEMM can run on a GPU, and a plan that names one of
// each.
#pragma once

#include "quantized_gemm/problem.h"

namespace paddle_ext::quantized_gemm {

// The fused mainloops dequantize in registers. The other one dequantizes panels of the weight into
// the workspace, and multiplies them with cuBLAS.
enum class Mainloop { kDequantize, kMma, kWgmma, kGemv, kDirect };

// A thread block of a fused mainloop computes `tokens` by kTileWidth sums, `depth` at a step.
struct TileShape {
  int tokens, depth, warps, blocks_per_sm;
  bool dense_only = false;  // Kernels that serve only groups of tokens do without it.
};

inline constexpr int kTileWidth = 128;
inline constexpr TileShape kMmaTiles[] = {{16, 128, 8, 2}, {64, 64, 4, 2}};
inline constexpr TileShape kGemvTiles[] = {{8, 256, 8, 2}, {16, 256, 8, 2}};
inline constexpr TileShape kWgmmaTiles[] = {
    {16, 128, 8, 2},       {32, 128, 8, 2},        {64, 128, 8, 1},  {96, 128, 8, 1, true},
    {128, 128, 8, 1},      {144, 128, 8, 1, true}, {160, 128, 8, 1}, {192, 128, 8, 1, true},
    {224, 64, 8, 1, true}, {256, 64, 8, 1}};
// These have no depth, and another width: a warp takes one or two fragments of 16 channels.
inline constexpr TileShape kDirectTiles[] = {
    {8, 0, 16, 2}, {8, 0, 16, 2}, {16, 0, 16, 1}, {16, 0, 8, 2}};
HOST_DEVICE constexpr int DirectFragments(int tile) { return tile == 0 ? 1 : 2; }

constexpr int TileCount(Mainloop mainloop) {
  constexpr size_t kCounts[] = {0, std::size(kMmaTiles), std::size(kWgmmaTiles),
                                std::size(kGemvTiles), std::size(kDirectTiles)};
  return kCounts[static_cast<int>(mainloop)];
}

constexpr TileShape ShapeOf(Mainloop mainloop, int tile) {
  constexpr const TileShape* kTiles[] = {nullptr, kMmaTiles, kWgmmaTiles, kGemvTiles, kDirectTiles};
  return kTiles[static_cast<int>(mainloop)][tile];
}

// Whether the blocks of a cluster may share such a tile. Where two blocks fit on an SM, a cluster's
// tend to share one, and gain nothing.
inline constexpr int kLargestCluster = 4;
constexpr bool CanCluster(Mainloop mainloop, const TileShape& shape) {
  return mainloop == Mainloop::kWgmma && shape.blocks_per_sm == 1;
}

inline constexpr int kMmaStages = 4;

// What the planner needs to know of a format.
struct FormatCost {
  int stage_bits;       // Shared memory for each weight of a stage, with scales and padding.
  int cycles;           // Hopper's SM cycles to dequantize 16 of a tile's depth.
  int gemv_tokens = 0;  // Up to this many, a forward runs Mainloop::kGemv on Hopper.
  int piece_depth = 0;  // Its Reader's, if it has one for Mainloop::kDirect.
};

// Whether a format, on one matrix or on groups, ever gets this tile. Only those are compiled.
constexpr bool IsCompiled(Mainloop mainloop, int tile, const FormatCost& cost, bool dense) {
  const TileShape shape = ShapeOf(mainloop, tile);
  const bool direct = dense && cost.piece_depth > 0;
  if (mainloop == Mainloop::kDirect) return direct;
  if (mainloop == Mainloop::kGemv) return !direct && shape.tokens <= cost.gemv_tokens;
  return dense || !shape.dense_only;
}

// An upper bound on the shared memory of one block of the mma.sync mainloop, which asserts it.
constexpr int MmaSharedBytes(int tokens, int depth, int stage_bits) {
  return kMmaStages * depth * (2 * tokens + kTileWidth * stage_bits / 8);
}

// A fused mainloop's work is tiles_across by tiles_down tiles, each of `steps` steps along the
// depth. `blocks` thread blocks take the tiles in turn, in waves. The tiles of a last, partly
// filled wave may instead be split (stream-K): their steps are laid end to end, and cut into
// `shares` equal parts, one for each block. Or, if there is less than one wave or the sums are
// very long, each tile may be split among the blocks of a `cluster`.
struct Plan {
  Mainloop mainloop;
  int tile;  // An index into that mainloop's tile shapes.
  int tiles_across, tiles_down, steps, blocks;
  int split_tiles, shares;
  int cluster = 1;
  int team_log2;  // Mainloop::kDirect has only this and `blocks`.

  HOST_DEVICE int whole_tiles() const { return tiles_across * tiles_down - split_tiles; }
  TileShape shape() const { return ShapeOf(mainloop, tile); }

  // Steps are counted here from the first split tile's first.
  HOST_DEVICE unsigned FirstStepOf(unsigned share) const {
    return share * split_tiles * steps / shares;
  }
  HOST_DEVICE unsigned ShareOf(unsigned step) const {
    return ((step + 1) * shares - 1) / (split_tiles * steps);
  }
};

// Whether cuBLAS can do the work, and whether a low-rank update would then cost a pass of its own.
enum class Cublas { kCannot, kCan, kAfterUpdate };

// The fastest plan for one matrix.
Plan PlanDense(const Problem& problem, const FormatCost& cost, Cublas cublas, const Gpu& gpu);

// The fastest tile for groups of tokens whose sizes only the GPU knows. They have this mean, and
// none is larger than `most`. Without the dense tiles, the choice does not depend on the sizes of
// the matrices. The caller fills in tiles_down.
Plan PlanGrouped(const Problem& problem, const FormatCost& cost, double mean, int64_t most,
                 bool has_dense_tiles, const Gpu& gpu);

Choice Choose(const Problem& problem, const Plan& plan, const Gpu& gpu);

// How much of the width each panel of Mainloop::kDequantize covers.
int64_t PanelWidth(const Problem& problem, const Gpu& gpu);

}  // namespace paddle_ext::quantized_gemm
