// The one launcher of every quantized GEMM: it plans, and then runs a fused mainloop or cuBLAS.
#pragma once

#include "quantized_gemm/mainloop_cublas.h"
#include "quantized_gemm/mainloop_direct.cuh"
#include "quantized_gemm/mainloop_mma.cuh"
#include "quantized_gemm/mainloop_wgmma.cuh"
#include "quantized_gemm/split_k.cuh"

namespace paddle_ext::quantized_gemm {

// Finds the plan's tile among those of kMainloop, from kIndex on.
template <bool kBackward, Mainloop kMainloop, int kIndex = 0, typename Kernel>
Status LaunchMainloop(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  constexpr bool kDense = Kernel::kServesLayers;
  if constexpr (kIndex + 1 < TileCount(kMainloop)) {
    if (plan.tile != kIndex) {
      return LaunchMainloop<kBackward, kMainloop, kIndex + 1>(kernel, plan, queue);
    }
  }
  return DispatchHalf(kernel.dtype, [&](auto type) -> Status {
    using Shape = Tile<decltype(type), kBackward, Kernel::Epilogue::kSums, kMainloop, kIndex>;
    if constexpr (!IsCompiled(kMainloop, kIndex, Kernel::Cost(kBackward), kDense)) {
      return {"the plan names a tile that this format lacks"};
    } else if constexpr (kMainloop == Mainloop::kDirect) {
      return LaunchDirect<Shape>(kernel, plan, queue);
    } else if constexpr (kMainloop == Mainloop::kMma) {
      return LaunchMma<Shape>(kernel, plan, queue);
    } else {
      return LaunchWgmma<Shape>(kernel, plan, queue);
    }
  });
}

template <bool kBackward, typename Kernel>
Status LaunchFused(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  auto launch = plan.mainloop == Mainloop::kMma
                    ? LaunchMainloop<kBackward, Mainloop::kMma, 0, Kernel>
                    : LaunchMainloop<kBackward, Mainloop::kWgmma, 0, Kernel>;
  if constexpr (!kBackward) {
    if (plan.mainloop == Mainloop::kDirect) launch = LaunchMainloop<false, Mainloop::kDirect>;
  }
  RETURN_IF_ERROR(launch(kernel, plan, queue));
  if constexpr (Kernel::Scheduler::kSplits) {
    if (plan.shares > 0) return LaunchReduceSplits(kernel, kernel.epilogue, plan, queue);
  }
  return {};
}

template <typename Format>
Status LaunchGrad(const Kernel<Format>& kernel, const Plan& plan, const Queue& queue) {
  return LaunchFused<true>(kernel, plan, queue);
}

// Only LowRankUpdate has a backward, so no other epilogue compiles kernels for one.
template <typename Format, typename Scheduler, typename Epilogue>
Status Launch(const Kernel<Format, Scheduler, Epilogue>& given, const Queue& queue) {
  Kernel<Format, Scheduler, Epilogue> kernel = given;
  const Plan plan = kernel.MakePlan(queue.gpu);
  if (kernel.scheduler.groups && !kernel.scheduler.tiles) {
    Arena arena(queue.workspace);
    kernel.scheduler.TakeList(plan, arena);
    RETURN_IF_ERROR(LaunchTileList(kernel.scheduler, plan, kernel.out, kernel.width, queue));
  }
  if constexpr (decltype(kernel)::kServesLayers) {
    if (plan.mainloop == Mainloop::kDequantize) return LaunchCublas(kernel, queue);
  }
  if constexpr (kHasUpdate<Epilogue>) {
    if (kernel.backward) return LaunchGrad(kernel, plan, queue);
  }
  if (kernel.backward) return {"this epilogue has no backward"};
  return LaunchFused<false>(kernel, plan, queue);
}

}  // namespace paddle_ext::quantized_gemm
