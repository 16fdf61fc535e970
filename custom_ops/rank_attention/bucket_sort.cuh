// A counting sort by a whole grid, which is one cluster or else is launched cooperatively.
#pragma once

#include <cooperative_groups.h>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "rank_attention/plan.h"

namespace paddle_ext::rank_attention {

inline constexpr int kIndexWarps = kIndexThreads / kWarp;

DEVICE void SyncGrid() {
  ClusterSize() == gridDim.x ? SyncCluster() : cooperative_groups::this_grid().sync();
}

template <typename Body>
DEVICE void ForEachInGrid(int count, Body body) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    body(i);
  }
}

// A stable counting sort: calls place(item, position), in the order of bucket_of(item) and then of
// item. Each warp owns a run of items and a counter for each bucket. It walks its run once to count
// and, when the counters have been turned into positions, once more to place.
template <typename BucketOf, typename Place>
DEVICE void SortIntoBuckets(int items, const Buckets& buckets, BucketOf bucket_of, Place place) {
  extern __shared__ int shared[];  // [warps + 2][buckets]
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, count = buckets.count;
  int *counters = shared + warp * count, *before = shared + kIndexWarps * count,
      *totals = before + count;
  const unsigned run = RoundUp(CeilDiv(items, gridDim.x * kIndexWarps), kWarp);
  const unsigned begin = (blockIdx.x * kIndexWarps + warp) * run, end = min(begin + run, items);
  const auto walk = [&](auto visit) {
    for (unsigned item = begin + lane; item - lane < end; item += kWarp) {
      const int bucket = item < end ? bucket_of(item) : -1;
      const unsigned alike = __match_any_sync(~0u, bucket);
      const int earlier = __popc(alike & ((1u << lane) - 1));
      if (item < end) visit(item, bucket, counters[bucket] + earlier);
      __syncwarp();
      if (item < end && earlier == 0) counters[bucket] += __popc(alike);
      __syncwarp();
    }
  };

  for (int bucket = lane; bucket < count; bucket += kWarp) counters[bucket] = 0;
  __syncwarp();
  walk([](int, int, int) {});
  __syncthreads();
  for (int bucket = warp; bucket < count; bucket += kIndexWarps) {
    const int own = lane < kIndexWarps ? shared[lane * count + bucket] : 0,
              sum = WarpInclusiveSum(own);
    if (lane < kIndexWarps) shared[lane * count + bucket] = sum - own;
    if (lane == kWarp - 1) buckets.histograms[bucket * gridDim.x + blockIdx.x] = sum;
  }
  SyncGrid();

  for (int bucket = warp; bucket < count; bucket += kIndexWarps) {
    int earlier = 0, total = 0;
#pragma unroll 5
    for (int block = lane; block < gridDim.x; block += kWarp) {
      const int size = buckets.histograms[bucket * gridDim.x + block];
      earlier += block < blockIdx.x ? size : 0;
      total += size;
    }
    earlier = __reduce_add_sync(~0u, earlier);
    total = __reduce_add_sync(~0u, total);
    if (lane == 0) before[bucket] = earlier, totals[bucket] = total;
  }
  __syncthreads();
  for (int bucket = lane, carry = 0; bucket - lane < count; bucket += kWarp) {
    const int total = bucket < count ? totals[bucket] : 0, stop = carry + WarpInclusiveSum(total);
    if (bucket < count) {
      counters[bucket] += stop - total + before[bucket];
      if (blockIdx.x == 0 && warp == 0) buckets.starts[bucket + 1] = stop;
    }
    carry = __shfl_sync(~0u, stop, kWarp - 1);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) buckets.starts[0] = 0;
  __syncwarp();
  walk([&](int item, int, int position) { place(item, position); });
}

inline Grid GridOf(const Buckets& buckets, const Gpu& gpu) {
  constexpr int kLargestCluster = 8;
  const int shared_bytes = (kIndexWarps + 2) * buckets.count * sizeof(int);
  if (gpu.arch == 90 && buckets.blocks <= kLargestCluster)
    return {buckets.blocks, kIndexThreads, shared_bytes, buckets.blocks};
  return {buckets.blocks, kIndexThreads, shared_bytes, 1, Start::kTogether};
}

}  // namespace paddle_ext::rank_attention
