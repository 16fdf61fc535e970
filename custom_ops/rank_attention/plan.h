// The tiles and the workspace of the rank attention kernels.
#pragma once

#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {

inline constexpr int kIndexThreads = 512;

// How a tile is multiplied (engines.cuh). Corrected TF32 has the accuracy of fp32.
enum class Arithmetic { kFp64, kFp32, kTf32, kCorrectedMma, kCorrectedWgmma };

struct Tiling {
  Arithmetic arithmetic;
  int rows, columns;
  double step_time;  // About what each step of a tile costs a busy SM, in microseconds.

  constexpr int blocks_per_sm() const { return rows > 64 ? 1 : 3; }
};

inline constexpr Tiling kTilings[] = {{Arithmetic::kFp64, 64, 64, 0.5},
                                      {Arithmetic::kFp32, 64, 64, 0.40},
                                      {Arithmetic::kFp32, 64, 128, 0.75},
                                      {Arithmetic::kTf32, 64, 64, 0.25},
                                      {Arithmetic::kTf32, 64, 128, 0.38},
                                      {Arithmetic::kCorrectedMma, 64, 64, 0.32},
                                      {Arithmetic::kCorrectedMma, 64, 128, 0.52},
                                      {Arithmetic::kCorrectedWgmma, 128, 64, 0.44},
                                      {Arithmetic::kCorrectedWgmma, 128, 96, 0.54},
                                      {Arithmetic::kCorrectedWgmma, 128, 128, 0.63},
                                      {Arithmetic::kCorrectedWgmma, 128, 160, 0.75}};

// The state of a stable counting sort. Bucket b ends up as items [starts[b], starts[b + 1]).
struct Buckets {
  int count, blocks;
  int* starts;      // [count + 1]
  int* histograms;  // [count, blocks]
};

// One addend of an output row: in[source] @ P[block]. A negative source is HotRows::sums[~source].
struct alignas(8) Term {
  int block, source;
};

struct alignas(8) Span {
  int begin, count;
};

// A pair in the linked list of those that name one row.
struct alignas(8) Link {
  int block, next;
};

// For a table in which many pairs name one row (hot_rows.cuh).
inline constexpr int kDigitBits = 8;

struct HotRows {
  int* found;
  int smallest;  // A run of at least this many pairs is summed before it is multiplied.
  Buckets digits;
  int* order;  // [pairs]
  void* sums;  // [pairs / smallest, C]
};

struct ProductPlan {
  int tiling;       // An index into kTilings.
  Buckets buckets;  // Rows by their rank, with those that have none last.
  int* rows;
  Span* spans;  // Each row's terms.
  Term* terms;
  // For x_grad, whose terms are found by inverting the table.
  int* cursor;
  Link* links;
  HotRows hot_rows;
  float* transposed_param;  // [R * R, C, PaddedWidth(D)], if x_grad runs on wgmma.
};

// Whole 32-byte sectors of fp32.
HOST_DEVICE constexpr int64_t PaddedWidth(int64_t width) { return RoundUp(width, 8); }

struct alignas(8) RowPair {
  int feature, gradient;
};

struct ParamGradPlan {
  int tiling;       // An index into kTilings.
  int64_t tiles;    // Of one [D, C] block.
  int slices;       // Equal parts of the sorted pairs.
  Buckets buckets;  // Pairs by RankTable::Block().
  RowPair* pairs;
  void* partials;  // [slices, 2, D, C]
};

ProductPlan Plan(const RankProduct& product, const Gpu& gpu, Arena& arena);
ParamGradPlan Plan(const RankAttentionGrad& grad, const Gpu& gpu, Arena& arena);

// Each fills the plan's indices from the table.
Status LaunchIndex(const RankProduct& product, const ProductPlan& plan, const Queue& queue);
Status LaunchIndex(const RankAttentionGrad& grad, const ParamGradPlan& plan, const Queue& queue);

}  // namespace paddle_ext::rank_attention
