#include "rank_attention/plan.h"

namespace paddle_ext::rank_attention {
namespace {

const KernelName kKernels[2][2] = {
    {KernelName("bucketed, 64 x 64"), KernelName("bucketed, 64 x 128")},
    {KernelName("bucketed, 64 x 64, TF32"), KernelName("bucketed, 64 x 128, TF32")}};

Buckets MakeBuckets(int count, int64_t items, const Gpu& gpu, Arena& arena) {
  const int blocks = Clamp(CeilDiv(items, kIndexThreads), 1, gpu.sm_count);
  return {count, blocks, arena.Take<int>(count + 1), arena.Take<int>(count * blocks)};
}

// Wide tiles do more arithmetic for each load, but in fp64 they need too many registers.
bool SuitsWideTiles(const RankProblem& problem, int64_t width) {
  return problem.dtype == Dtype::kFloat32 && RoundUp(width, 128) - width < 64;
}

template <typename Problem>
Choice Measure(const Problem& problem, const Gpu& gpu) {
  Arena arena;
  const bool wide = Plan(problem, gpu, arena).tile_columns == 128;
  const bool tf32 = problem.allow_tf32 && problem.dtype == Dtype::kFloat32;
  return {kKernels[tf32][wide], arena.bytes()};
}

}  // namespace

ProductPlan Plan(const RankProduct& product, const Gpu& gpu, Arena& arena) {
  const RankTable& table = product.table;
  const int64_t wide_tiles = CeilDiv(table.rows, kRankTileRows) * CeilDiv(product.width(), 128);
  // Tiles of the two widths are about as efficient, and narrow ones share out more evenly. x_grad
  // reads P along its rows, which favours wide ones while they make one full wave.
  const bool one_wave = wide_tiles > gpu.sm_count && wide_tiles <= kRankBlocksPerSm * gpu.sm_count;
  const bool wide = product.transposed && SuitsWideTiles(product, product.width()) && one_wave;
  const int inverted = product.transposed ? table.pairs() : 0;
  return {wide ? 128 : 64,
          MakeBuckets(table.max_rank + 1, Max(table.rows, inverted), gpu, arena),
          arena.Take<int>(table.rows),
          arena.Take<Span>(table.rows),
          arena.Take<Term>(table.pairs()),
          arena.Take<int>(inverted),
          arena.Take<int>(1),
          arena.Take<Term>(inverted)};
}

ParamGradPlan Plan(const RankParamGrad& grad, const Gpu& gpu, Arena& arena) {
  const RankTable& table = grad.table;
  const int columns = SuitsWideTiles(grad, grad.c) ? 128 : 64;
  const int64_t tiles = CeilDiv(grad.d, kRankTileRows) * CeilDiv(grad.c, columns);
  const int slices = Clamp(kRankBlocksPerSm * gpu.sm_count / tiles, 1, CeilDiv(table.pairs(), 64));
  return {columns,
          tiles,
          slices,
          MakeBuckets(table.out_of_range() + 1, table.pairs(), gpu, arena),
          arena.Take<RowPair>(table.pairs()),
          arena.Take(slices > 1 ? slices * 2 * grad.d * grad.c * SizeOf(grad.dtype) : 0)};
}

Choice Choose(const RankProduct& product, const Gpu& gpu) { return Measure(product, gpu); }
Choice Choose(const RankParamGrad& grad, const Gpu& gpu) { return Measure(grad, gpu); }

}  // namespace paddle_ext::rank_attention
