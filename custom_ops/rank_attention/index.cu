// Turns the rank table into the lists that the products walk (see plan.h), on the device.
//
// Each kernel is a cooperative launch, whose grid synchronizes between its steps. Integer atomics
// decide only where a list is stored, never the order within it, so the sums that follow keep their
// bits.
#include <cooperative_groups.h>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "rank_attention/plan.h"

namespace paddle_ext::rank_attention {
namespace {

constexpr int kWarps = kIndexThreads / kWarp;

DEVICE void SyncGrid() { cooperative_groups::this_grid().sync(); }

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
  int *counters = shared + warp * count, *before = shared + kWarps * count,
      *totals = before + count;
  const unsigned run = RoundUp(CeilDiv(items, gridDim.x * kWarps), kWarp);
  const unsigned begin = (blockIdx.x * kWarps + warp) * run, end = min(begin + run, items);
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
  for (int bucket = warp; bucket < count; bucket += kWarps) {
    const int own = lane < kWarps ? shared[lane * count + bucket] : 0, sum = WarpInclusiveSum(own);
    if (lane < kWarps) shared[lane * count + bucket] = sum - own;
    if (lane == kWarp - 1) buckets.histograms[bucket * gridDim.x + blockIdx.x] = sum;
  }
  SyncGrid();

  for (int bucket = warp; bucket < count; bucket += kWarps) {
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

__global__ void __launch_bounds__(kIndexThreads)
    SortPairs(RankTable table, ParamGradPlan plan, bool gathered) {
  const int slots = table.max_rank;
  SortIntoBuckets(
      table.pairs(), plan.buckets,
      [&](int pair) { return table.Block(pair / slots, pair % slots); },
      [&](int pair, int position) {
        const int feature = gathered ? pair : table.Peer(pair / slots, pair % slots);
        plan.pairs[position] = {feature, pair / slots};
      });
}

// Rows of one rank use the same blocks of P, in both directions, when the table is consistent.
DEVICE void SortRows(const RankTable& table, const ProductPlan& plan) {
  const auto bucket_of = [&](int row) {
    const int64_t rank = table.Rank(row);
    return rank >= 1 && rank <= table.max_rank ? rank - 1 : table.max_rank;
  };
  SortIntoBuckets(table.rows, plan.buckets, bucket_of,
                  [&](int row, int position) { plan.rows[position] = row; });
}

// A row's terms are its live slots, in the order of their blocks.
__global__ void __launch_bounds__(kIndexThreads) ListSlots(RankTable table, ProductPlan plan) {
  ForEachInGrid(table.rows, [&](int row) {
    Span span{row * table.max_rank, 0};
    for (int slot = 0; slot < table.max_rank; ++slot) {
      const int block = table.Block(row, slot);
      if (block >= table.dead()) continue;
      int place = 0;
      for (int other = 0; other < table.max_rank; ++other) {
        place += table.Block(row, other) < block + (other < slot);
      }
      plan.terms[span.begin + place] = {block, static_cast<int>(table.Peer(row, slot))};
      ++span.count;
    }
    plan.spans[row] = span;
  });
  SortRows(table, plan);
}

// A row's terms are the live pairs that name it, in the order of their blocks and then their rows.
__global__ void __launch_bounds__(kIndexThreads) ListMentions(RankTable table, ProductPlan plan) {
  const int slots = table.max_rank;
  const auto for_each_live = [&](auto body) {
    ForEachInGrid(table.pairs(), [&](int pair) {
      const int block = table.Block(pair / slots, pair % slots);
      if (block < table.dead())
        body(pair, block, plan.spans[table.Peer(pair / slots, pair % slots)]);
    });
  };
  ForEachInGrid(table.rows, [&](int row) { plan.spans[row] = {}; });
  ForEachInGrid(1, [&](int) { *plan.cursor = 0; });
  SortRows(table, plan);  // Synchronizes the grid on its way.

  for_each_live(
      [&](int pair, int, Span& span) { plan.arrivals[pair] = atomicAdd(&span.count, 1); });
  SyncGrid();
  ForEachInGrid(RoundUp(table.rows, kWarp), [&](int row) {
    const int count = row < table.rows ? plan.spans[row].count : 0, sum = WarpInclusiveSum(count);
    const int base = threadIdx.x % kWarp == kWarp - 1 ? atomicAdd(plan.cursor, sum) : 0;
    const int begin = __shfl_sync(~0u, base, kWarp - 1) + sum - count;
    if (row < table.rows) plan.spans[row].begin = begin;
  });
  SyncGrid();
  for_each_live([&](int pair, int block, Span& span) {
    plan.unsorted[span.begin + plan.arrivals[pair]] = {block, pair};
  });
  SyncGrid();
  for_each_live([&](int pair, int block, Span span) {
    int place = 0;
#pragma unroll 4
    for (int i = 0; i < span.count; ++i) {
      const Term other = plan.unsorted[span.begin + i];
      place += other.block < block + (other.source < pair);
    }
    plan.terms[span.begin + place] = {block, pair / slots};
  });
}

Grid GridOf(const Buckets& buckets) {
  const int shared_bytes = (kWarps + 2) * buckets.count * sizeof(int);
  return {buckets.blocks, kIndexThreads, shared_bytes, 1, Start::kTogether};
}

}  // namespace

Status LaunchIndex(const RankProduct& product, const ProductPlan& plan, const Queue& queue) {
  return LaunchKernel(product.transposed ? ListMentions : ListSlots, GridOf(plan.buckets), queue,
                      product.table, plan);
}

Status LaunchIndex(const RankParamGrad& grad, const ParamGradPlan& plan, const Queue& queue) {
  return LaunchKernel(SortPairs, GridOf(plan.buckets), queue, grad.table, plan, grad.gathered);
}

}  // namespace paddle_ext::rank_attention
