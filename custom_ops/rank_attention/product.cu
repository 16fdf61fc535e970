// out[row] = sum over the row's terms of in[source] @ P[block]: the forward, and with P transposed
// the gradient of x. Both come as a sorted list of terms for each row (index.cu).
//
// A tile is 64 or 128 rows of one rank by some columns. Its thread block merges the rows' lists.
// Each round takes the lowest block that any row has next, and multiplies for all the rows that
// have it; the others read zeros. A table of page views takes R rounds, and any other table just
// takes more. Where only one thread block fits an SM, each takes many tiles in turn.
//
// Hopper's mainloop cannot read P transposed, so for x's gradient the index kernel copies it.
#include "rank_attention/launch.cuh"

namespace paddle_ext::rank_attention {
namespace {

constexpr int kNoBlock = INT32_MAX;

// The positions in plan.rows of the tile's rows. Tiles do not straddle ranks.
template <int kRows>
DEVICE Span RowsOfTile(const Buckets& buckets, int tile) {
  for (int bucket = 0; bucket < buckets.count; ++bucket) {
    const int begin = buckets.starts[bucket], count = buckets.starts[bucket + 1] - begin;
    const int skipped = tile * kRows;
    if (skipped < count) return {begin + skipped, count - skipped};
    tile -= CeilDiv(count, kRows);
  }
  return {};
}

// The blocks of P, or of its transposed copy.
struct Blocks {
  const void* data;
  int rows, columns;
};

// A job for tile_gemm.cuh. With kTransposed, it multiplies by the transposes of the blocks.
template <bool kTransposed>
struct MergeTerms {
  static constexpr bool kDepthLastInA = true, kDepthLastInB = kTransposed, kRecomputes = true;

  RankProduct product;
  ProductPlan plan;
  Blocks blocks;

  template <typename Gemm>
  DEVICE void operator()(Gemm& gemm) const {
    using T = typename Gemm::Element;
    PrefetchArray(product.param, product.table.dead() * product.d * product.c * sizeof(T));
    PrefetchArray(product.in, product.table.rows * product.depth() * sizeof(T));
    WaitForPreviousKernel();
    const unsigned tiles_across = CeilDiv(product.width(), Gemm::kColumns);
    for (unsigned index = blockIdx.x;; index += gridDim.x) {
      const Span tile = RowsOfTile<Gemm::kRows>(plan.buckets, index / tiles_across);
      if (tile.count == 0) return;
      const Target<T> target{static_cast<T*>(product.out), int(product.width()),
                             int(index % tiles_across * Gemm::kColumns)};
      // The first kRows threads each follow one row's list.
      int row =
          threadIdx.x < min(tile.count, Gemm::kRows) ? plan.rows[tile.begin + threadIdx.x] : -1;
      const Span list = row < 0 ? Span{} : plan.spans[row];
      // A row with an index out of range becomes NaN, and takes nothing from the tile.
      if (row >= 0 && !product.table.InRange(row)) {
#pragma unroll 1
        for (int i = 0; i < min(Gemm::kColumns, target.columns_left()); ++i)
          target.RowAt(row)[i] = NAN;
        row = -1;
      }
      Merge(gemm, list, target.first_column);
      gemm.Store(target, row);
      if constexpr (!Gemm::kIsPersistent) return;
    }
  }

  // A row that sat out a round must not keep the NaN that its zeros made of an Inf in that block.
  template <typename T>
  DEVICE T Recompute(int row, int column) const {
    T sum = 0;
    for (int i = 0; i < plan.spans[row].count; ++i) {
      const Term term = plan.terms[plan.spans[row].begin + i];
      const T *in = SourceOf<T>(term), *param = BlockOf<T>(term.block);
      for (int64_t k = 0; k < product.depth(); ++k) {
        sum +=
            in[k] *
            param[kTransposed ? int64_t{column} * blocks.columns + k : k * blocks.columns + column];
      }
    }
    return sum;
  }

  template <typename Gemm>
  DEVICE void Merge(Gemm& gemm, Span list, int first_column) const {
    using T = typename Gemm::Element;
    __shared__ int lowest[kFetchThreads / kWarp];
    __shared__ const T* sources[Gemm::kRows];
    const int depth = product.depth();
    const auto pop = [&] { return list.count-- > 0 ? plan.terms[list.begin++] : Term{kNoBlock}; };
    for (Term next = pop();;) {
      const int warp_lowest = __reduce_min_sync(~0u, next.block);
      if (threadIdx.x % kWarp == 0) lowest[threadIdx.x / kWarp] = warp_lowest;
      SyncFetchers();
      const int block = __reduce_min_sync(~0u, lowest[threadIdx.x % (Gemm::kRows / kWarp)]);
      if (block == kNoBlock) return;
      if (threadIdx.x < Gemm::kRows) {
        sources[threadIdx.x] = next.block == block ? SourceOf<T>(next) : nullptr;
      }
      if (next.block == block) next = pop();

      const T* param = BlockOf<T>(block);
      gemm.Accumulate(depth, [&](auto& a, auto& b, int first) {
        a.Fetch(depth, first, [&](int r) { return sources[r]; });
        b.Fetch(blocks.columns, kTransposed ? first : first_column, [&](int r) {
          const int row = r + (kTransposed ? first_column : first);
          return row < blocks.rows ? param + int64_t{row} * blocks.columns : nullptr;
        });
      });
    }
  }

  template <typename T>
  DEVICE const T* SourceOf(const Term& term) const {
    return term.source >= 0
               ? static_cast<const T*>(product.in) + term.source * product.depth()
               : static_cast<const T*>(plan.hot_rows.sums) + ~term.source * product.depth();
  }

  template <typename T>
  DEVICE const T* BlockOf(int block) const {
    return static_cast<const T*>(blocks.data) + int64_t{block} * blocks.rows * blocks.columns;
  }
};

}  // namespace

Status Launch(const RankProduct& product, const Queue& queue) {
  Arena arena(queue.workspace);
  const ProductPlan plan = Plan(product, queue.gpu, arena);
  RETURN_IF_ERROR(LaunchIndex(product, plan, queue));
  const Tiling& tiling = kTilings[plan.tiling];
  const int64_t tiles = (product.table.rows / tiling.rows + plan.buckets.count) *
                        CeilDiv(product.width(), tiling.columns);
  const int64_t grid = tiling.blocks_per_sm() == 1 ? Min(tiles, queue.gpu.sm_count) : tiles;
  const int d = product.d, c = product.c;
  const Blocks blocks = plan.transposed_param
                            ? Blocks{plan.transposed_param, c, int(PaddedWidth(d))}
                            : Blocks{product.param, d, c};
  return DispatchBool(product.transposed && !plan.transposed_param, [&](auto transposed) {
    return LaunchJob(MergeTerms<transposed()>{product, plan, blocks}, plan.tiling, grid, queue);
  });
}

}  // namespace paddle_ext::rank_attention
