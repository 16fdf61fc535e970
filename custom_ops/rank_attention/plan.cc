#include "rank_attention/plan.h"

#include <algorithm>
#include <cmath>
#include <deque>

namespace paddle_ext::rank_attention {
namespace {

// For the hot rows' sums or the transposed parameter, and for both together.
constexpr int64_t kMaxPartBytes = 48 << 20, kMaxScratchBytes = 60 << 20;

// The model of time is in microseconds. It is a least-squares fit to every tiling's time at 255
// sizes on an H100, where the tiling that it chooses is on average 1% slower than the best.
constexpr double kResultTime = 1.7e-4;     // For an SM to store a result.
constexpr double kPartialTime = 7e-4;      // For an SM to store a partial sum, and to add it later.
constexpr double kTransposeTime = 2.9e-4;  // For a thread block to move a value.
constexpr double kRaggedRowTime = 1e-3;    // In each step, for a row that is not whole vectors.
// Where one block fills an SM, it starts early. Smaller ones would crowd onto a few SMs.
constexpr double kLateStartTime = 1.5;
// Where several blocks fit on an SM, the last runs alone for a while, and more slowly.
constexpr double kTailTiles = 0.6, kFewestTiles = 1.6;

double StepTime(const Tiling& tiling, int64_t width) {
  return tiling.step_time + (width % 4 != 0) * kRaggedRowTime * tiling.rows;
}

const std::deque<KernelName> kKernels = [] {
  constexpr const char* kSuffixes[] = {", fp64", "", ", TF32", ", corrected TF32, mma.sync",
                                       ", corrected TF32, wgmma"};
  std::deque<KernelName> names;
  for (const Tiling& tiling : kTilings) {
    names.emplace_back("bucketed, " + std::to_string(tiling.rows) + " x " +
                       std::to_string(tiling.columns) +
                       kSuffixes[static_cast<int>(tiling.arithmetic)]);
  }
  return names;
}();

Buckets MakeBuckets(int count, int64_t items, const Gpu& gpu, Arena& arena) {
  const int blocks = Clamp(CeilDiv(items, kIndexThreads), 1, gpu.sm_count);
  return {count, blocks, arena.Take<int>(count + 1), arena.Take<int>(count * blocks)};
}

// Corrected TF32 costs two TF32 products. Only the large chips (sm_80, sm_90, sm_100 and their
// like) run those more than twice as fast as FMAs.
bool Suits(Arithmetic arithmetic, const RankProblem& problem, const Gpu& gpu) {
  if (problem.dtype == Dtype::kFloat64) return arithmetic == Arithmetic::kFp64;
  if (problem.allow_tf32) return arithmetic == Arithmetic::kTf32;
  if (gpu.shared_bytes <= kSmallestGpu.shared_bytes) return arithmetic == Arithmetic::kFp32;
  return arithmetic == Arithmetic::kCorrectedMma ||
         (arithmetic == Arithmetic::kCorrectedWgmma && gpu.arch == 90);
}

// The index of the suitable tiling with the least `time(tiling)`.
template <typename Time>
int Fastest(const RankProblem& problem, const Gpu& gpu, Time time) {
  const auto price = [&](const Tiling& tiling) {
    const double start = tiling.blocks_per_sm() > 1 ? kLateStartTime : 0;
    return Suits(tiling.arithmetic, problem, gpu) ? start + time(tiling) : INFINITY;
  };
  const auto is_faster = [&](const Tiling& a, const Tiling& b) { return price(a) < price(b); };
  return std::min_element(std::begin(kTilings), std::end(kTilings), is_faster) - kTilings;
}

HotRows PlanHotRows(const RankProduct& product, int64_t most_bytes, const Gpu& gpu, Arena& arena) {
  const int64_t pairs = product.table.pairs(), row_bytes = product.c * SizeOf(product.dtype);
  const int smallest = Max(4, CeilDiv(pairs, Max(most_bytes / Max(row_bytes, 1), 1)));
  return {arena.Take<int>(1), smallest, MakeBuckets(1 << kDigitBits, pairs, gpu, arena),
          arena.Take<int>(pairs), arena.Take(pairs / smallest * row_bytes)};
}

template <typename Problem>
Choice Measure(const Problem& problem, const Gpu& gpu) {
  Arena arena;
  const int tiling = Plan(problem, gpu, arena).tiling;
  return {kKernels[tiling], arena.bytes()};
}

}  // namespace

ProductPlan Plan(const RankProduct& product, const Gpu& gpu, Arena& arena) {
  const RankTable& table = product.table;
  const int inverted = product.transposed ? table.pairs() : 0;
  const Buckets buckets = MakeBuckets(table.max_rank + 1, Max(table.rows, inverted), gpu, arena);
  const auto values_to_transpose = [&](const Tiling& tiling) {
    const bool must = product.transposed && tiling.arithmetic == Arithmetic::kCorrectedWgmma;
    return must ? 1.0 * table.dead() * product.c * PaddedWidth(product.d) : 0;
  };
  const int tiling = Fastest(product, gpu, [&](const Tiling& tiling) -> double {
    if (values_to_transpose(tiling) * sizeof(float) > kMaxPartBytes) return INFINITY;
    const int64_t down = table.max_rank * CeilDiv(table.rows, table.max_rank * tiling.rows);
    const double on_an_sm = 1.0 * down * CeilDiv(product.width(), tiling.columns) / gpu.sm_count;
    const double tiles = tiling.blocks_per_sm() > 1 ? std::max(on_an_sm + kTailTiles, kFewestTiles)
                                                    : std::ceil(on_an_sm);
    const int64_t steps = table.max_rank * CeilDiv(product.depth(), 16);
    return tiles * (steps * StepTime(tiling, product.depth()) +
                    kResultTime * tiling.rows * tiling.columns) +
           kTransposeTime * values_to_transpose(tiling) / buckets.blocks;
  });
  const int64_t copy_bytes = values_to_transpose(kTilings[tiling]) * sizeof(float);
  const int64_t hot_bytes = Min(kMaxPartBytes, kMaxScratchBytes - copy_bytes);
  return {tiling,
          buckets,
          arena.Take<int>(table.rows),
          arena.Take<Span>(table.rows),
          arena.Take<Term>(table.pairs()),
          arena.Take<int>(1),
          arena.Take<Link>(inverted),
          product.transposed ? PlanHotRows(product, hot_bytes, gpu, arena) : HotRows{},
          copy_bytes > 0 ? arena.Take<float>(copy_bytes / sizeof(float)) : nullptr};
}

ParamGradPlan Plan(const RankAttentionGrad& grad, const Gpu& gpu, Arena& arena) {
  const RankTable& table = grad.table;
  const auto tiles_of = [&](const Tiling& tiling) {
    return CeilDiv(grad.d, tiling.rows) * CeilDiv(grad.c, tiling.columns);
  };
  const auto slices_of = [&](const Tiling& tiling) {
    const int64_t wave = tiling.blocks_per_sm() * gpu.sm_count;
    return Clamp(wave / tiles_of(tiling), 1, CeilDiv(table.pairs(), 64));
  };
  const int tiling = Fastest(grad, gpu, [&](const Tiling& tiling) {
    const int64_t blocks = tiles_of(tiling) * slices_of(tiling);
    const double results = 1.0 * blocks * tiling.rows * tiling.columns / gpu.sm_count;
    const int64_t steps = CeilDiv(table.pairs(), 16 * slices_of(tiling));
    return CeilDiv(blocks, gpu.sm_count) * steps * StepTime(tiling, grad.d) +
           kPartialTime * results;
  });
  const int64_t tiles = tiles_of(kTilings[tiling]);
  const int slices = slices_of(kTilings[tiling]);
  return {tiling,
          tiles,
          slices,
          MakeBuckets(table.out_of_range() + 1, table.pairs(), gpu, arena),
          arena.Take<RowPair>(table.pairs()),
          arena.Take(slices > 1 ? slices * 2 * grad.d * grad.c * SizeOf(grad.dtype) : 0)};
}

Choice Choose(const RankProduct& product, const Gpu& gpu) { return Measure(product, gpu); }
Choice Choose(const RankAttentionGrad& grad, const Gpu& gpu) { return Measure(grad, gpu); }

}  // namespace paddle_ext::rank_attention
