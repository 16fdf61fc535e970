// out[row] = sum over the row's terms of in[source] @ P[block]: the forward, and with P transposed
// the gradient of x. Both come as a sorted list of terms for each row (index.cu).
//
// A thread block owns 64 or 128 rows of one rank and a tile of columns, and merges the rows' lists.
// Each round takes the lowest block that any row has next, and multiplies for all the rows that
// have it; the others read zeros. A table of page views takes R rounds, and any other table just
// takes more.
#include "rank_attention/engines.cuh"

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

template <typename T>
DEVICE const T* SourceOf(const RankProduct& product, const ProductPlan& plan, const Term& term) {
  return term.source >= 0
             ? static_cast<const T*>(product.in) + term.source * product.depth()
             : static_cast<const T*>(plan.crowds.sums) + ~term.source * product.depth();
}

// One element from its own terms alone.
template <typename T>
DEVICE T Recompute(const RankProduct& product, const ProductPlan& plan, int row, int column) {
  T sum = 0;
  for (int i = 0; i < plan.spans[row].count; ++i) {
    const Term term = plan.terms[plan.spans[row].begin + i];
    const T* in = SourceOf<T>(product, plan, term);
    const T* param = static_cast<const T*>(product.param) + term.block * product.d * product.c;
    for (int64_t k = 0; k < product.depth(); ++k) {
      sum += in[k] * param[product.transposed ? column * product.c + k : k * product.c + column];
    }
  }
  return sum;
}

template <typename Engine, bool kTransposed>
__global__ void __launch_bounds__(2 * Engine::kRows, Engine::kBlocksPerSm)
    MergeTerms(RankProduct product, ProductPlan plan) {
  using T = typename Engine::Element;
  constexpr int kRows = Engine::kRows, kThreads = 2 * kRows;
  __shared__ int rows[kRows], lowest[kThreads / kWarp];
  __shared__ const T* sources[kRows];
  const int depth = product.depth(), width = product.width();
  const unsigned tiles_across = CeilDiv(width, Engine::kColumns);
  const int first_column = blockIdx.x % tiles_across * Engine::kColumns;
  const Span tile = RowsOfTile<kRows>(plan.buckets, blockIdx.x / tiles_across);
  if (tile.count == 0) return;

  // The first kRows threads each follow one row's list.
  const int row = threadIdx.x < min(tile.count, kRows) ? plan.rows[tile.begin + threadIdx.x] : -1;
  if (threadIdx.x < kRows) rows[threadIdx.x] = row;
  Span list = row < 0 ? Span{} : plan.spans[row];
  const auto pop = [&] { return list.count-- > 0 ? plan.terms[list.begin++] : Term{kNoBlock}; };
  Term next = pop();
  bool suspect = row >= 0 && !product.table.InRange(row);

  Engine engine;
  while (true) {
    const int warp_lowest = __reduce_min_sync(~0u, next.block);
    if (threadIdx.x % kWarp == 0) lowest[threadIdx.x / kWarp] = warp_lowest;
    __syncthreads();
    const int block = __reduce_min_sync(~0u, lowest[threadIdx.x % (kRows / kWarp)]);
    if (block == kNoBlock) break;
    if (threadIdx.x < kRows) {
      sources[threadIdx.x] = next.block == block ? SourceOf<T>(product, plan, next) : nullptr;
    }
    if (next.block == block) next = pop();

    const T* param = static_cast<const T*>(product.param) + block * product.d * product.c;
    Accumulate<Ring<Engine, true, kTransposed>>(engine, depth, [&](auto& a, auto& b, int first) {
      a.Fetch(depth, first, [&](int r) { return sources[r]; });
      const int first_d = kTransposed ? first_column : first, d = product.d;
      const int c = product.c;
      b.Fetch(c, kTransposed ? first : first_column,
              [&](int r) { return first_d + r < d ? param + int64_t{first_d + r} * c : nullptr; });
    });
  }
  T* out = static_cast<T*>(product.out);
  StoreTile(engine, out, width, first_column, [&](int r) { return rows[r]; });

  // Rare: a row with an index out of range becomes NaN, and a row that sat out a round must not
  // keep the NaN that its zeros made of an Inf in that block.
  engine.ForEachRun([&](int, int, const T* values) {
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; ++i) suspect |= isnan(values[i]);
  });
  if (!__syncthreads_or(suspect)) return;
  for (int i = threadIdx.x; i < kRows * Engine::kColumns; i += kThreads) {
    const int target = rows[i / Engine::kColumns], column = first_column + i % Engine::kColumns;
    if (target < 0 || column >= width) continue;
    T& element = out[int64_t{target} * width + column];
    if (isnan(element)) element = Recompute<T>(product, plan, target, column);
    if (!product.table.InRange(target)) element = NAN;
  }
}

}  // namespace

Status Launch(const RankProduct& product, const Queue& queue) {
  Arena arena(queue.workspace);
  const ProductPlan plan = Plan(product, queue.gpu, arena);
  RETURN_IF_ERROR(LaunchIndex(product, plan, queue));
  return DispatchEngine(plan.tiling, [&](auto engine) {
    using Engine = decltype(engine);
    const int64_t tiles_down = product.table.rows / Engine::kRows + plan.buckets.count;
    return DispatchBool(product.transposed, [&](auto transposed) {
      const Grid grid{tiles_down * CeilDiv(product.width(), Engine::kColumns), 2 * Engine::kRows,
                      sizeof(Ring<Engine, true, transposed()>)};
      return LaunchKernel(MergeTerms<Engine, transposed()>, grid, queue, product, plan);
    });
  });
}

}  // namespace paddle_ext::rank_attention
