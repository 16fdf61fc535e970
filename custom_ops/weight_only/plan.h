// The GPU kernels for a weight-only product, and how one is chosen.
#pragma once

#include "weight_only/weight_only.h"

namespace paddle_ext {

// A block's share of a fused product: `tokens` rows by columns(), `depth` at a time.
struct FusedTile {
  const char* name;
  int tokens, depth, warps;
  int fragments;  // Of 16 columns, for each warp.
  int blocks_per_sm;

  HOST_DEVICE constexpr int columns() const { return warps * fragments * 16; }
};

inline constexpr FusedTile kMmaTiles[] = {
    {"fused, mma.sync, 16 tokens", 16, 128, 8, 1, 2},
    {"fused, mma.sync, 64 tokens", 64, 64, 4, 2, 2},
};

inline constexpr FusedTile kWgmmaTiles[] = {
    {"fused, wgmma, 16 tokens", 16, 128, 8, 1, 2},  {"fused, wgmma, 32 tokens", 32, 128, 8, 1, 2},
    {"fused, wgmma, 64 tokens", 64, 128, 8, 1, 1},  {"fused, wgmma, 128 tokens", 128, 128, 8, 1, 1},
    {"fused, wgmma, 176 tokens", 176, 64, 8, 1, 1}, {"fused, wgmma, 256 tokens", 256, 64, 8, 1, 1},
};

enum class WeightOnlyKernel { kPanels, kMma, kWgmma };

// A fused kernel's work is its tiles, each cut along the depth into `splits` parts.
struct WeightOnlyPlan {
  WeightOnlyKernel kernel;
  int tile;  // An index into that kernel's tiles.
  int tiles_across, tiles_down, splits, steps;

  HOST_DEVICE int parts() const { return tiles_across * tiles_down * splits; }
};

WeightOnlyPlan Plan(const WeightOnlyGemm& gemm, const Gpu& gpu);

// Columns of the product for each dequantized panel.
int64_t PanelWidth(const WeightOnlyGemm& gemm);

Status LaunchPanels(const WeightOnlyGemm& gemm, const Queue& queue);

// With more than one split, these leave fp32 sums [splits, m, width] in the workspace.
Status LaunchMma(const WeightOnlyGemm& gemm, const WeightOnlyPlan& plan, const Queue& queue);
Status LaunchWgmma(const WeightOnlyGemm& gemm, const WeightOnlyPlan& plan, const Queue& queue);

}  // namespace paddle_ext
