// The terms of x_grad, for a table with a hot row: one that many pairs name.
//
// A thread block of product.cu takes a round for each term of a row. But the pairs that name row j
// and use the same block, which we call a run, can share one:
//
//   sum over the run of out_grad[i] @ P[block]^T = (sum over the run of out_grad[i]) @ P[block]^T
//
// So the grid sorts all the pairs by peer and block with a radix sort, and sums each long run into
// a row of the workspace. The sum is a tree of fixed shape, in which a warp computes each node.
#pragma once

#include "common/numbers.h"
#include "rank_attention/bucket_sort.cuh"

namespace paddle_ext::rank_attention {

// A page view names each row at most R times. With this many more, a row counts as hot.
inline constexpr int kMostExtraMentions = 16;

// All the pairs, in the order of their keys and then their numbers. The whole grid constructs it.
class SortedPairs {
 public:
  // The passes write to the two arrays in turn, and the last of them to `result`.
  DEVICE SortedPairs(const RankTable& table, const Buckets& digits, int* result, int* spare)
      : table_(table) {
    const int passes = CeilDiv(64 - __clzll(FirstKeyOf(table.rows)), kDigitBits);
    for (int pass = 0, shift = 0; pass < passes; ++pass, shift += kDigitBits) {
      int* sorted = (passes - pass) % 2 ? result : spare;
      SortIntoBuckets(
          table.pairs(), digits, [&](int at) { return KeyAt(at) >> shift & (digits.count - 1); },
          [&](int at, int position) { sorted[position] = PairAt(at); });
      order_ = sorted;
      SyncGrid();
    }
  }

  DEVICE int PairAt(int position) const { return order_ ? order_[position] : position; }
  DEVICE int RowAt(int position) const { return PairAt(position) / table_.max_rank; }
  DEVICE int64_t FirstKeyOf(int64_t peer) const { return peer * table_.dead(); }

  // Pairs that are not live come last.
  DEVICE int64_t KeyAt(int position) const {
    const int row = RowAt(position), slot = PairAt(position) % table_.max_rank;
    const int block = table_.Block(row, slot);
    return block < table_.dead() ? FirstKeyOf(table_.Peer(row, slot)) + block
                                 : FirstKeyOf(table_.rows);
  }

  // The first position whose key is not less than `key`.
  DEVICE int Find(int64_t key) const {
    int low = 0, high = table_.pairs();
    while (low < high) {
      const int middle = low + (high - low) / 2;
      KeyAt(middle) < key ? low = middle + 1 : high = middle;
    }
    return low;
  }

 private:
  const RankTable& table_;
  const int* order_ = nullptr;
};

// Leaves the sum of each long run in the first of its slots. A node of the tree adds `fan` rows,
// and those of the lowest level take one slot each. That leaves a run room before the next one's
// slots.
template <typename T>
DEVICE void SumLongRuns(const RankProduct& product, const HotRows& hot_rows,
                        const SortedPairs& pairs, const Span* runs) {
  constexpr int kColumns = 4, kInFlight = 8;
  const int64_t c = product.c, fan = Max(kWarp, 2 * hot_rows.smallest);
  const int count = product.table.pairs(), lane = threadIdx.x % kWarp;
  // Adds every `gap`-th of the run's rows, from `first` on.
  const auto add = [&](const Span& run, int64_t first, int64_t gap) {
    const auto slot = [&](int64_t offset) {
      return static_cast<T*>(hot_rows.sums) + (run.begin / hot_rows.smallest + offset / fan) * c;
    };
    const int64_t end = Min(run.count, first + fan * gap);
    for (int64_t column = lane; column - lane < c; column += kColumns * kWarp) {
      T sums[kColumns] = {};
      for (int64_t batch = first; batch < end; batch += kWarp * gap) {
        const int64_t own = Min(batch + lane * gap, end - 1);
        const T* own_row =
            gap > 1 ? slot(own)
                    : static_cast<const T*>(product.in) + pairs.RowAt(run.begin + own) * c;
#pragma unroll kInFlight
        for (int i = 0; i < kWarp; ++i) {
          const T* row = BitCast<const T*>(__shfl_sync(~0u, BitCast<uint64_t>(own_row), i));
#pragma unroll
          for (int j = 0; j < kColumns; ++j) {
            const bool counts = batch + i * gap < end && column + j * kWarp < c;
            sums[j] += counts ? row[column + j * kWarp] : 0;
          }
        }
      }
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (column + j * kWarp < c) slot(first)[column + j * kWarp] = sums[j];
      }
    }
  };
  for (int64_t gap = 1; gap < count; gap *= fan) {
    ForEachInGrid(RoundUp(count, kWarp), [&](int position) {
      const Span run = position < count ? runs[position] : Span{};
      const int offset = position - run.begin;
      const bool is_node = run.count >= hot_rows.smallest && offset % (fan * gap) == 0 &&
                           (gap == 1 || offset + gap < run.count);
      for (unsigned nodes = __ballot_sync(~0u, is_node); nodes; nodes &= nodes - 1) {
        const int node = position - lane + __ffs(nodes) - 1;
        add(runs[node], node - runs[node].begin, gap);
      }
    });
    SyncGrid();
  }
}

// Fills plan.spans and plan.terms, given each row's count. The plan's other arrays serve as
// scratch.
template <typename T>
DEVICE void ListHotMentions(const RankProduct& product, const ProductPlan& plan) {
  const RankTable& table = product.table;
  const SortedPairs pairs(table, plan.hot_rows.digits, plan.hot_rows.order,
                          reinterpret_cast<int*>(plan.terms));

  Span* runs = reinterpret_cast<Span*>(plan.links);  // The one that holds each position.
  ForEachInGrid(table.pairs(), [&](int position) {
    const int64_t key = pairs.KeyAt(position);
    const int begin = pairs.Find(key);
    runs[position] = {begin, key < pairs.FirstKeyOf(table.rows) ? pairs.Find(key + 1) - begin : 0};
  });
  SyncGrid();

  ForEachInGrid(table.rows, [&](int row) {
    const int mentions = plan.spans[row].count;
    Span span{mentions > 0 ? pairs.Find(pairs.FirstKeyOf(row)) : 0, 0};
    for (int position = span.begin; position < span.begin + mentions;) {
      const bool is_summed = runs[position].count >= plan.hot_rows.smallest;
      const int block = pairs.KeyAt(position) - pairs.FirstKeyOf(row);
      plan.terms[span.begin + span.count++] = {
          block, is_summed ? ~(position / plan.hot_rows.smallest) : pairs.RowAt(position)};
      position += is_summed ? runs[position].count : 1;
    }
    plan.spans[row] = span;
  });
  SumLongRuns<T>(product, plan.hot_rows, pairs, runs);
}

}  // namespace paddle_ext::rank_attention
