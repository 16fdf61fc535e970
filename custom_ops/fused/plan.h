// The GPU kernels for a packed product, and how one is chosen.
#pragma once

#include "fused/product.h"

namespace paddle_ext {

// Every format stores the depth in runs of this many, which share a scale or part of one.
inline constexpr int kChunk = 64;

// A block's share of a fused product: `tokens` rows by kTileColumns, `depth` at a time.
struct FusedTile {
  const char* name;
  int tokens, depth, warps, blocks_per_sm;
};

inline constexpr int kTileColumns = 128;

inline constexpr FusedTile kMmaTiles[] = {
    {"fused, mma.sync, 16 tokens", 16, 128, 8, 2},
    {"fused, mma.sync, 64 tokens", 64, 64, 4, 2},
};

inline constexpr FusedTile kWgmmaTiles[] = {
    {"fused, wgmma, 16 tokens", 16, 128, 8, 2},  {"fused, wgmma, 32 tokens", 32, 128, 8, 2},
    {"fused, wgmma, 64 tokens", 64, 128, 8, 1},  {"fused, wgmma, 128 tokens", 128, 128, 8, 1},
    {"fused, wgmma, 176 tokens", 176, 64, 8, 1}, {"fused, wgmma, 256 tokens", 256, 64, 8, 1},
};

enum class ProductKernel { kPanels, kMma, kWgmma };

// A fused kernel's work is its tiles, each cut along the depth into `splits` parts.
struct ProductPlan {
  ProductKernel kernel;
  int tile;  // An index into that kernel's tiles.
  int tiles_across, tiles_down, splits, steps;

  HOST_DEVICE int parts() const { return tiles_across * tiles_down * splits; }
  const FusedTile& shape() const {
    return kernel == ProductKernel::kMma ? kMmaTiles[tile] : kWgmmaTiles[tile];
  }
};

// What a format's decoding costs on Hopper.
struct DecodeCost {
  int cycles;          // For 16 of a tile's depth;
  int lone_cycles;     // and the same for a block that was meant to share its SM, and does not.
  int64_t fused_rows;  // With more rows than this, panels and cuBLAS are faster.
};

ProductPlan Plan(const Product& product, const DecodeCost& cost, const Gpu& gpu);
Choice Choose(const Product& product, const ProductPlan& plan, const Gpu& gpu);

// Columns of the product for each decoded panel.
int64_t PanelWidth(const Product& product, const Gpu& gpu);

// `decode(panel, buffer, &operand)` launches the decoding of a panel, and says how it will lie.
template <typename Decode>
Status LaunchPanels(const Product& product, const Queue& queue, Decode decode) {
  void* buffer = static_cast<char*>(queue.workspace) + kGemmWorkspaceBytes;
  for (int64_t first = 0, step = PanelWidth(product, queue.gpu); first < product.width;
       first += step) {
    const Panel panel = product.PanelAt(first, step);
    Operand decoded;
    RETURN_IF_ERROR(decode(panel, buffer, &decoded));
    RETURN_IF_ERROR(Launch(product.With(panel, decoded), queue));
  }
  return {};
}

}  // namespace paddle_ext
