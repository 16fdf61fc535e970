// Split-K within a thread block cluster: the blocks add up their sums for one tile through each
// other's shared memory, with no second kernel.
//
// The sums of warp w belong to block w % cluster, and the other blocks send it theirs. They go
// where the ring of stages was, so each block must have only this tile.
#pragma once

#include "common/ptx.cuh"

namespace paddle_ext {

// The first kWarps warps of each block call this, and the others must have exited. Returns whether
// `acc` now holds the whole sums.
template <int kWarps, int kMostBlocks, int kCount, typename Stages>
DEVICE bool SumOverCluster(float (&acc)[kCount], unsigned cluster, Stages& stages) {
  using Sums = float4[kCount / 4][kWarp];
  static_assert((kWarps + kMostBlocks - 1) * sizeof(Sums) <= sizeof(Stages));
  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const unsigned owner = warp % cluster, own = RankInCluster();
  Sums* from_each = reinterpret_cast<Sums*>(&stages) + (warp - owner);

  SyncCluster();  // No block reads its ring any more.
  if (own != owner) {
    const uint32_t address = AddressInBlock(owner, &from_each[own][0][lane]);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      StoreInCluster(address + i * sizeof(float4[kWarp]), acc + 4 * i);
    }
  }
  SyncCluster();
  if (own != owner) return false;
#pragma unroll 1
  for (unsigned rank = 0; rank < cluster; ++rank) {
    if (rank == own) continue;
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float4 part = from_each[rank][i][lane];
      float* sums = acc + 4 * i;
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }
  return true;
}

}  // namespace paddle_ext
