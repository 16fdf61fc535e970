// The GPU kernels for a linear layer's gradients, and how they are chosen.
#pragma once

#include "common/numbers.h"
#include "linear/linear.h"

namespace paddle_ext::linear {

inline constexpr int kBoxSide = 64;
inline constexpr int kNarrowTile = 128, kNarrowWidth = 256;

inline constexpr int kFewestParamTilesK = 2;

// The tiles of LinearKernel::kFusedWgradBias, in the weight's own layout.
struct ParamTile {
  int rows, columns;
  double step_cost;  // For 64 rows, in the model of plan.cc.

  constexpr int size() const { return rows * columns; }
};
inline constexpr ParamTile kParamTiles[] = {{192, 192, 0.819}, {128, 256, 0.713},
                                            {128, 192, 0.584}, {128, 128, 0.375},
                                            {128, 64, 0.336},  {192, 128, 0.627}};

enum class LinearKernel {
  kUnfused,         // Two cuBLAS products and a column sum.
  kEpilogue,        // Two cuBLAS products, one of which also sums the bias.
  kNarrow,          // All three gradients in one pass.
  kFusedWgradBias,  // cuBLAS for input_grad, and one pass for the other two.
};

// A work item of the fused kernels is one tile of the weight and one split, which is its split-K
// share of the rows. kFusedWgradBias splits only the tiles that would leave its last wave partly
// empty.
struct LinearPlan {
  LinearKernel kernel;
  int tiles_k, tiles_n, splits;
  int tile;         // An index into kParamTiles.
  int whole_tiles;  // The first tiles, which take all the rows.
  int cluster = 1;  // Or 2, in which case a cluster adds up a tile's two splits.
  float*
      weight_sums;    // kNarrow: [splits, k * n]. kFusedWgradBias: [splits, split_tiles(), a tile].
  float* bias_sums;   // [bias_rows(), n]
  BFloat16* carries;  // [blocks, a tile], for sums of more than kLongestSum rows.

  HOST_DEVICE int split_tiles() const { return tiles_k * tiles_n - whole_tiles; }
  HOST_DEVICE int items() const { return whole_tiles + split_tiles() * splits; }
  HOST_DEVICE bool leaves_partials() const {
    return kernel == LinearKernel::kNarrow || splits > cluster;
  }
  int bias_rows() const { return kernel == LinearKernel::kNarrow ? splits * tiles_k : splits; }
};

LinearPlan Plan(const LinearV2Grad& linear, const Gpu& gpu, Arena& arena);

Status LaunchNarrow(const LinearV2Grad& linear, const LinearPlan& plan, const Queue& queue);
Status LaunchFusedWgradBias(const LinearV2Grad& linear, const LinearPlan& plan, const Queue& queue);

}  // namespace paddle_ext::linear
