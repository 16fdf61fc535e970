// The tiles and the workspace of the rank attention kernels.
#pragma once

#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {

inline constexpr int kRankTileRows = 64;
inline constexpr int kRankBlocksPerSm = 3;
inline constexpr int kIndexThreads = 512;

// The state of a stable counting sort. Bucket b ends up as items [starts[b], starts[b + 1]).
struct Buckets {
  int count, blocks;
  int* starts;      // [count + 1]
  int* histograms;  // [count, blocks]
};

// One addend of an output row: in[source] @ P[block].
struct alignas(8) Term {
  int block, source;
};

struct alignas(8) Span {
  int begin, count;
};

struct ProductPlan {
  int tile_columns;
  Buckets buckets;  // Rows by their rank, with those that have none last.
  int* rows;
  Span* spans;  // Each row's terms.
  Term* terms;
  // For x_grad, whose terms are found by inverting the table.
  int *arrivals, *cursor;
  Term* unsorted;
};

struct alignas(8) RowPair {
  int feature, gradient;
};

struct ParamGradPlan {
  int tile_columns;
  int64_t tiles;    // Of one [D, C] block.
  int slices;       // Equal parts of the sorted pairs.
  Buckets buckets;  // Pairs by RankTable::Block().
  RowPair* pairs;
  void* partials;  // [slices, 2, D, C]
};

ProductPlan Plan(const RankProduct& product, const Gpu& gpu, Arena& arena);
ParamGradPlan Plan(const RankParamGrad& grad, const Gpu& gpu, Arena& arena);

// Each fills the plan's indices from the table.
Status LaunchIndex(const RankProduct& product, const ProductPlan& plan, const Queue& queue);
Status LaunchIndex(const RankParamGrad& grad, const ParamGradPlan& plan, const Queue& queue);

}  // namespace paddle_ext::rank_attention
