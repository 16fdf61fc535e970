// Turns the rank table into the lists that the products walk (see plan.h), on the device.
//
// Each kernel's grid synchronizes between its steps, and lets the product start early. Integer
// atomics decide where a list is stored and how it is linked, never its final order, so the sums
// that follow keep their bits.
#include "rank_attention/hot_rows.cuh"

namespace paddle_ext::rank_attention {
namespace {

__global__ void __launch_bounds__(kIndexThreads)
    SortPairs(RankTable table, ParamGradPlan plan, bool gathered) {
  LetNextKernelStart();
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
  LetNextKernelStart();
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

// A thread moves four values. Two lanes fill a sector, and the pairs of a warp read adjacent
// columns.
DEVICE void TransposeParam(const RankProduct& product, float* transposed) {
  const unsigned d = product.d, c = product.c, width = PaddedWidth(d);
  const unsigned count = product.table.dead() * c * (width / 4);
#pragma unroll 4
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const unsigned column = i / 2 % c, octet = i / 2 / c;
    const unsigned block = octet / (width / 8), row = octet % (width / 8) * 8 + i % 2 * 4;
    const float* from = static_cast<const float*>(product.param) + (block * d + row) * c + column;
    const auto value = [&](unsigned j) { return row + j < d ? __ldg(from + j * c) : 0; };
    *reinterpret_cast<float4*>(transposed + (block * c + column) * width + row) = {
        value(0), value(1), value(2), value(3)};
  }
}

// A row's terms are the live pairs that name it, in the order of their blocks and then their rows.
// The pairs first join a linked list for their peer. Each then finds its place by a walk along that
// list, which suits short lists only.
template <typename T>
__global__ void __launch_bounds__(kIndexThreads)
    ListMentions(const __grid_constant__ RankProduct product,
                 const __grid_constant__ ProductPlan plan) {
  LetNextKernelStart();
  const RankTable& table = product.table;
  const int slots = table.max_rank;
  ForEachInGrid(table.rows, [&](int row) { plan.spans[row] = {-1, 0}; });
  ForEachInGrid(1, [&](int) { *plan.cursor = *plan.hot_rows.found = 0; });
  if (plan.transposed_param) TransposeParam(product, plan.transposed_param);
  SortRows(table, plan);  // Synchronizes the grid on its way.

  // The lanes that name one row link up first, so that a hot row makes few atomic operations.
  ForEachInGrid(RoundUp(table.pairs(), kWarp), [&](int pair) {
    const int block = pair < table.pairs() ? table.Block(pair / slots, pair % slots) : table.dead();
    const int peer = block < table.dead() ? table.Peer(pair / slots, pair % slots) : -1;
    const unsigned alike = __match_any_sync(~0u, peer), lane = threadIdx.x % kWarp;
    if (peer < 0) return;
    const auto last_of = [&](unsigned lanes) { return pair - int(lane) + 31 - __clz(lanes); };
    if (const unsigned earlier = alike & ((1u << lane) - 1)) {
      plan.links[pair] = {block, last_of(earlier)};
    } else {
      const int count = atomicAdd(&plan.spans[peer].count, __popc(alike)) + __popc(alike);
      plan.links[pair] = {block, atomicExch(&plan.spans[peer].begin, last_of(alike))};
      if (count > slots + kMostExtraMentions) *plan.hot_rows.found = 1;
    }
  });
  SyncGrid();
  if (*plan.hot_rows.found) return ListHotMentions<T>(product, plan);

  ForEachInGrid(RoundUp(table.rows, kWarp), [&](int row) {
    const Span list = row < table.rows ? plan.spans[row] : Span{-1, 0};
    const int sum = WarpInclusiveSum(list.count);
    const int base = threadIdx.x % kWarp == kWarp - 1 ? atomicAdd(plan.cursor, sum) : 0;
    const int begin = __shfl_sync(~0u, base, kWarp - 1) + sum - list.count;
    for (int pair = list.begin; pair >= 0; pair = plan.links[pair].next) {
      const int block = plan.links[pair].block;
      int place = 0;
      for (int other = list.begin; other >= 0; other = plan.links[other].next) {
        place += plan.links[other].block < block + (other < pair);
      }
      plan.terms[begin + place] = {block, pair / slots};
    }
    if (row < table.rows) plan.spans[row].begin = begin;
  });
}

}  // namespace

Status LaunchIndex(const RankProduct& product, const ProductPlan& plan, const Queue& queue) {
  if (!product.transposed) {
    return LaunchKernel(ListSlots, GridOf(plan.buckets, queue.gpu), queue, product.table, plan);
  }
  static_assert(kMaxGpuRank < 1 << kDigitBits, "the sort by digits must need the larger grid");
  return DispatchWide(product.dtype, [&](auto type) {
    return LaunchKernel(ListMentions<decltype(type)>, GridOf(plan.hot_rows.digits, queue.gpu),
                        queue, product, plan);
  });
}

Status LaunchIndex(const RankAttentionGrad& grad, const ParamGradPlan& plan, const Queue& queue) {
  return LaunchKernel(SortPairs, GridOf(plan.buckets, queue.gpu), queue, grad.table, plan,
                      grad.gathered);
}

}  // namespace paddle_ext::rank_attention
