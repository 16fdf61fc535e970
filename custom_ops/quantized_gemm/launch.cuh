// The one launcher of every quantized GEMM: it plans, and then runs a fused mainloop or cuBLAS.
#pragma once

#include "quantized_gemm/mainloop_cublas.h"
#include "quantized_gemm/mainloop_mma.cuh"
#include "quantized_gemm/mainloop_wgmma.cuh"
#include "quantized_gemm/split_k.cuh"

namespace paddle_ext::quantized_gemm {

// Calls `body(Tile<...>{})` for entry `index` of kTiles.
template <bool kBackward, int kSections, const auto& kTiles, int kIndex = 0, typename Body>
Status DispatchTile(Dtype dtype, int index, Body body) {
  if constexpr (kIndex + 1 < std::size(kTiles)) {
    if (index != kIndex) {
      return DispatchTile<kBackward, kSections, kTiles, kIndex + 1>(dtype, index, body);
    }
  }
  return DispatchHalf(dtype, [&](auto type) {
    constexpr TileShape kShape = kTiles[kIndex];
    return body(Tile<decltype(type), kBackward, kSections, kShape.tokens, kShape.depth,
                     kShape.warps, kShape.blocks_per_sm>{});
  });
}

template <bool kBackward, typename Kernel>
Status LaunchFused(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  constexpr int kSections = Kernel::Epilogue::kSums;
  float* partials = plan.splits > 1 ? static_cast<float*>(queue.workspace) : nullptr;
  const auto mma = [&](auto tile) {
    return LaunchMma<decltype(tile)>(kernel, plan, partials, queue);
  };
  const auto wgmma = [&](auto tile) {
    return LaunchWgmma<decltype(tile)>(kernel, plan, partials, queue);
  };
  RETURN_IF_ERROR(
      (plan.mainloop == Mainloop::kMma
           ? DispatchTile<kBackward, kSections, kMmaTiles>(kernel.dtype, plan.tile, mma)
           : DispatchTile<kBackward, kSections, kWgmmaTiles>(kernel.dtype, plan.tile, wgmma)));
  if constexpr (Kernel::Scheduler::kSplits) {
    if (partials) return LaunchReduceSplits(kernel, kernel.epilogue, partials, plan.splits, queue);
  }
  return {};
}

// Only the plain linear layer has a backward, so no other combination compiles kernels for one.
template <typename Format, typename Scheduler, typename Epilogue>
Status Launch(const Kernel<Format, Scheduler, Epilogue>& kernel, const Queue& queue) {
  const Plan plan = kernel.MakePlan(queue.gpu);
  if constexpr (Kernel<Format, Scheduler, Epilogue>::kSuitsCublas) {
    if (plan.mainloop == Mainloop::kDequantize) return LaunchCublas(kernel, queue);
    if (kernel.backward) return LaunchFused<true>(kernel, plan, queue);
  }
  if (kernel.backward) return {"this scheduler and epilogue have no backward"};
  return LaunchFused<false>(kernel, plan, queue);
}

}  // namespace paddle_ext::quantized_gemm
