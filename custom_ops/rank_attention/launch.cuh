// Runs a job (tile_gemm.cuh) with the mainloop and the engine that a tiling names.
#pragma once

#include "rank_attention/engines.cuh"
#include "rank_attention/mainloop_sm80.cuh"
#include "rank_attention/mainloop_sm90.cuh"

namespace paddle_ext::rank_attention {

// Finds the tiling among kTilings, from kIndex on.
template <int kIndex = 0, typename Job>
Status LaunchJob(const Job& job, int tiling, int64_t blocks, const Queue& queue) {
  if constexpr (kIndex + 1 < std::size(kTilings)) {
    if (tiling != kIndex) return LaunchJob<kIndex + 1>(job, tiling, blocks, queue);
  }
  constexpr Arithmetic kKind = kTilings[kIndex].arithmetic;
  constexpr int kColumns = kTilings[kIndex].columns;
  if constexpr (kKind == Arithmetic::kCorrectedWgmma && Job::kDepthLastInB) {
    return {"the plan names a tiling that cannot read a transposed parameter"};
  } else if constexpr (kKind == Arithmetic::kCorrectedWgmma) {
    return LaunchSm90<kColumns>(job, blocks, queue);
  } else if constexpr (kKind == Arithmetic::kFp64 || kKind == Arithmetic::kFp32) {
    using T = std::conditional_t<kKind == Arithmetic::kFp64, double, float>;
    return LaunchSm80<FmaEngine<T, kColumns>>(job, blocks, queue);
  } else {
    using Engine = MmaEngine<kColumns, kKind == Arithmetic::kCorrectedMma>;
    return LaunchSm80<Engine>(job, blocks, queue);
  }
}

}  // namespace paddle_ext::rank_attention
