// From a plan to its kernel, for one format and direction.
#pragma once

#include "common/partial_sums.h"
#include "fused/mma.cuh"
#include "fused/wgmma.cuh"

namespace paddle_ext {

// Calls `body(Tile<...>{})` for entry `index` of kTiles.
template <bool kBackward, const auto& kTiles, int kIndex = 0, typename Body>
Status DispatchTile(Dtype dtype, int index, Body body) {
  if constexpr (kIndex + 1 < std::size(kTiles)) {
    if (index != kIndex) return DispatchTile<kBackward, kTiles, kIndex + 1>(dtype, index, body);
  }
  return DispatchHalf(dtype, [&](auto type) {
    constexpr FusedTile kTile = kTiles[kIndex];
    return body(Tile<decltype(type), kBackward, kTile.tokens, kTile.depth, kTile.warps,
                     kTile.blocks_per_sm>{});
  });
}

template <template <typename> class Format, bool kBackward, typename Gemm>
Status LaunchFused(const Gemm& gemm, const ProductPlan& plan, const Queue& queue) {
  float* partials = plan.splits > 1 ? static_cast<float*>(queue.workspace) : nullptr;
  const auto mma = [&](auto tile) {
    return LaunchMma<Format<decltype(tile)>>(gemm, plan, partials, queue);
  };
  const auto wgmma = [&](auto tile) {
    return LaunchWgmma<Format<decltype(tile)>>(gemm, plan, partials, queue);
  };
  RETURN_IF_ERROR((plan.kernel == ProductKernel::kMma
                       ? DispatchTile<kBackward, kMmaTiles>(gemm.dtype, plan.tile, mma)
                       : DispatchTile<kBackward, kWgmmaTiles>(gemm.dtype, plan.tile, wgmma)));
  if (!partials) return {};
  const int64_t size = gemm.m * gemm.width;
  const PartialRun splits{partials, plan.splits, size, size, gemm.out, gemm.bias, gemm.width};
  return Launch(PartialSums{gemm.dtype, {splits}}, queue);
}

}  // namespace paddle_ext
