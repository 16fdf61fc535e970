// Split-K within a thread block cluster (plan.h): the blocks add up their sums for one tile through
// each other's shared memory, with no second kernel.
//
// Each warp holds one fragment. Fragment f belongs to block f % cluster, and the other blocks send
// it their sums. They go where the ring of stages was, since each block has only this work tile.
#pragma once

#include "quantized_gemm/tile.cuh"

namespace paddle_ext::quantized_gemm {

// Every consumer warp of the cluster calls this. Returns whether `acc` now holds the whole sums.
template <typename Tile, typename Stages>
DEVICE bool SumOverCluster(typename Tile::Accumulators& acc, unsigned cluster, Stages& stages) {
  constexpr int kOctets = Tile::kTokens / 8;
  using Sums = float4[kOctets][kWarp];
  static_assert((kTileFragments + kLargestCluster - 1) * sizeof(Sums) <= sizeof(Stages));
  const unsigned fragment = threadIdx.x / kWarp, owner = fragment % cluster, own = RankInCluster();
  Sums* from_each = reinterpret_cast<Sums*>(&stages) + (fragment - owner);

  SyncCluster();  // No block reads its ring any more.
  if (own != owner) {
    const uint32_t address = AddressInBlock(owner, &from_each[own][0][Lane::index()]);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      StoreInCluster(address + octet * sizeof(float4[kWarp]), acc + 4 * octet);
    }
  }
  SyncCluster();
  if (own != owner) return false;
#pragma unroll 1
  for (unsigned rank = 0; rank < cluster; ++rank) {
    if (rank == own) continue;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float4 part = from_each[rank][octet][Lane::index()];
      float* sums = acc + 4 * octet;
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }
  return true;
}

}  // namespace paddle_ext::quantized_gemm
