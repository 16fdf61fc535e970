// The GPU kernels for a linear layer's gradients, and how they are chosen.
#pragma once

#include "linear/linear.h"

namespace paddle_ext::linear {

inline constexpr int kBoxSide = 64;
inline constexpr int kNarrowTile = 128, kNarrowWidth = 256;

inline constexpr int kFewestParamTilesK = 2;

// The tiles of LinearKernel::kParamGrad, in the weight's own layout.
struct ParamTile {
  int rows, columns;
  double step_cost;  // For 64 rows, in the model of plan.cc.
};
inline constexpr ParamTile kParamTiles[] = {{192, 192, 0.441}, {128, 256, 0.397},
                                            {128, 192, 0.310}, {128, 128, 0.187},
                                            {128, 64, 0.135},  {192, 128, 0.317}};

enum class LinearKernel {
  kSteps,      // Two cuBLAS products and a column sum.
  kEpilogue,   // Two cuBLAS products, one of which also sums the bias.
  kNarrow,     // All three gradients in one pass.
  kParamGrad,  // cuBLAS for input_grad, and one pass for the other two.
};

// A thread block of the fused kernels takes one tile of the weight and one slab, which is its
// split-K share of the rows.
struct LinearPlan {
  LinearKernel kernel;
  int tiles_k, tiles_n, slabs;
  int tile;            // An index into kParamTiles.
  int cluster = 1;     // Or 2, in which case a cluster adds up a tile's two slabs.
  float* weight_sums;  // [slabs, k * n]
  float* bias_sums;    // [bias_rows(), n]

  HOST_DEVICE int items() const { return tiles_k * tiles_n * slabs; }
  HOST_DEVICE bool leaves_partials() const {
    return kernel == LinearKernel::kNarrow || slabs > cluster;
  }
  int bias_rows() const { return kernel == LinearKernel::kNarrow ? slabs * tiles_k : slabs; }
};

LinearPlan Plan(const LinearGrad& linear, const Gpu& gpu, Arena& arena);

Status LaunchNarrow(const LinearGrad& linear, const LinearPlan& plan, const Queue& queue);
Status LaunchParamGrad(const LinearGrad& linear, const LinearPlan& plan, const Queue& queue);

}  // namespace paddle_ext::linear
