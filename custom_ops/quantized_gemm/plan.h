// The mainloops and tiles that a quantized GEMM can run on a GPU, and a plan that names one of
// each.
#pragma once

#include "quantized_gemm/problem.h"

namespace paddle_ext::quantized_gemm {

// The fused mainloops dequantize in registers. The other one dequantizes panels of the weight into
// the workspace, and multiplies them with cuBLAS.
enum class Mainloop { kDequantize, kMma, kWgmma, kDirect };

inline constexpr int kTileWidth = 128;

// Which kernels have a tile. Each takes time to compile, for every format, dtype and direction.
enum class Use { kAlways, kDense, kExtra };

// A thread block of a fused mainloop computes `tokens` by `width` sums, `depth` at a step. In a
// narrow tile, each half of the warps takes half of every step.
struct TileShape {
  int tokens, depth, warps, blocks_per_sm;
  Use use = Use::kAlways;
  int width = kTileWidth;

  constexpr bool is_narrow() const { return width < kTileWidth; }
};

// clang-format off
inline constexpr TileShape kMmaTiles[] = {
    {32, 128, 8, 2}, {64, 128, 4, 2}, {96, 64, 4, 2, Use::kExtra}, {128, 64, 4, 2, Use::kDense},
    {64, 128, 4, 2, Use::kExtra, 64}};
inline constexpr TileShape kWgmmaTiles[] = {
    {16, 128, 8, 2},               {32, 128, 8, 2},               {64, 128, 8, 1},
    {96, 128, 8, 1, Use::kDense},  {128, 128, 8, 1},              {144, 128, 8, 1, Use::kDense},
    {160, 128, 8, 1},              {176, 128, 8, 1, Use::kExtra}, {192, 128, 8, 1, Use::kDense},
    {208, 64, 8, 1, Use::kExtra},  {224, 64, 8, 1, Use::kDense},  {256, 64, 8, 1},
    {32, 256, 8, 1, Use::kExtra, 64}, {64, 256, 8, 1, Use::kExtra, 64},
    {96, 256, 8, 1, Use::kExtra, 64}};
// The format decides the depth of these, and DirectLimitsOf() the size of their blocks.
inline constexpr TileShape kDirectTiles[] = {
    {8, 0, 0, 0, Use::kDense, 16},  {8, 0, 0, 0, Use::kAlways, 32}, {8, 0, 0, 0, Use::kAlways, 64},
    {16, 0, 0, 0, Use::kDense, 32}, {16, 0, 0, 0, Use::kDense, 64}};
// clang-format on

constexpr int TileCount(Mainloop mainloop) {
  constexpr size_t kCounts[] = {0, std::size(kMmaTiles), std::size(kWgmmaTiles),
                                std::size(kDirectTiles)};
  return kCounts[static_cast<int>(mainloop)];
}

constexpr TileShape ShapeOf(Mainloop mainloop, int tile) {
  constexpr const TileShape* kTiles[] = {nullptr, kMmaTiles, kWgmmaTiles, kDirectTiles};
  return kTiles[static_cast<int>(mainloop)][tile];
}

// Whether the blocks of a cluster may share such a tile. Where two blocks fit on an SM, a cluster's
// tend to share one, and gain nothing.
inline constexpr int kLargestCluster = 4;
constexpr bool CanCluster(Mainloop mainloop, const TileShape& shape) {
  return mainloop == Mainloop::kWgmma && shape.blocks_per_sm == 1 && !shape.is_narrow();
}

// What the planner needs to know of a format.
struct FormatCost {
  int stage_bits;      // Shared memory for each weight of a stage, with its scales, rounded up.
  float read_bits;     // Global memory for each weight, as the cost model counts it.
  int cycles;          // Hopper's SM cycles to dequantize 16 of a tile's depth.
  int step_depth = 0;  // Its Reader's. With 0, Mainloop::kDirect is not used.
  bool has_levels = false;       // Whether that Reader leaves the scales to the sums.
  bool has_extra_tiles = false;  // Its Decoder must then take narrow ones.
};

// A Reader of levels does more for each step and less for each fragment, so its tiles are wider.
constexpr int WidestDirectTile(const FormatCost& cost) { return cost.has_levels ? 64 : 32; }

// Whether a format, on one matrix or on groups, ever gets this tile. Only those are compiled.
constexpr bool IsCompiled(Mainloop mainloop, int tile, const FormatCost& cost, bool dense) {
  const TileShape shape = ShapeOf(mainloop, tile);
  if (!dense && shape.use != Use::kAlways) return false;
  if (mainloop != Mainloop::kDirect) return shape.use != Use::kExtra || cost.has_extra_tiles;
  const int widest = WidestDirectTile(cost);
  return cost.step_depth > 0 && (shape.width == widest || (dense && shape.width == widest / 2));
}

// The most warps that a block of Mainloop::kDirect has, and how many such blocks an SM's registers
// hold. Few tokens on weights that are quick to decode do best with many warps.
struct DirectLimits {
  int warps, blocks_per_sm;
};

constexpr DirectLimits DirectLimitsOf(const TileShape& shape, const FormatCost& cost) {
  if (shape.tokens == 8) return {16, cost.has_levels ? 1 : 2};
  return {shape.width > 32 || cost.step_depth > kChunk ? 12 : 16, 1};
}

// An upper bound on the shared memory of one stage of the mma.sync mainloop, which asserts it.
constexpr int MmaStageBytes(const TileShape& shape, const FormatCost& cost) {
  constexpr int kPadding = 1024;
  return shape.depth * (2 * shape.tokens + shape.width * cost.stage_bits / 8) + kPadding;
}

// As many as let two blocks share an SM of sm_80.
constexpr int MmaStages(const TileShape& shape, const FormatCost& cost) {
  return Min(4, 81 * 1024 / MmaStageBytes(shape, cost));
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
  int warps, prefetched_depth;  // Only for Mainloop::kDirect.

  HOST_DEVICE int whole_tiles() const { return tiles_across * tiles_down - split_tiles; }
  int64_t steps_in_share() const { return CeilDiv(split_tiles * steps, shares); }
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

// The fastest tile for `groups` groups of tokens whose sizes only the GPU knows. They have this
// mean, and none is larger than `most`. Without the dense tiles, the tile's tokens do not depend on
// the sizes of the matrices. The caller fills in tiles_down.
Plan PlanGrouped(const Problem& problem, const FormatCost& cost, int64_t groups, double mean,
                 int64_t most, bool has_dense_tiles, const Gpu& gpu);

Choice Choose(const Problem& problem, const Plan& plan, const Gpu& gpu);

// How much of the width each panel of Mainloop::kDequantize covers.
int64_t PanelWidth(const Problem& problem, const Gpu& gpu);

}  // namespace paddle_ext::quantized_gemm
