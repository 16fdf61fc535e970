// The GPU kernels for a linear layer's gradients, and how they are chosen.
#pragma once

#include "linear/linear.h"

namespace paddle_ext::linear {

inline constexpr int kBoxSide = 64;
inline constexpr int kNarrowTile = 128, kNarrowWidth = 256, kParamTile = 192;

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
  float* weight_sums;  // [slabs, k * n]
  float* bias_sums;    // [slabs * tiles_k, n]

  int blocks() const { return tiles_k * tiles_n * slabs; }
};

LinearPlan Plan(const LinearGrad& linear, const Gpu& gpu, Arena& arena);

// Both leave the parameters' gradients as partial sums.
Status LaunchNarrow(const LinearGrad& linear, const LinearPlan& plan, const Queue& queue);
Status LaunchParamGrad(const LinearGrad& linear, const LinearPlan& plan, const Queue& queue);

}  // namespace paddle_ext::linear
