// The gradients of layer norm (see layer_norm.h) for rows of any width, from two reads.
//
// The first kernel gives each row a team of threads, which finds rowmean(g) and rowmean(g *
// normalized). In the second a thread owns N columns and every `splits`-th row: it writes x_grad
// and keeps the parameter sums, one partial row for each split. Rows go in batches, which bounds
// the workspace.
#include "layer_norm/team.cuh"

namespace paddle_ext::layer_norm {
namespace {

template <typename T, int N>
DEVICE Vector<T, N> LoadAt(const void* tensor, int64_t offset) {
  return Vector<T, N>::Load(static_cast<const T*>(tensor) + offset);
}

template <typename T, int N>
__global__ void __launch_bounds__(kMaxTeamLanes)
    LayerNormGradRowMeans(LayerNormGrad norm, Teams teams, int64_t first_row,
                          Pair<Acc<T>>* row_means) {
  using A = Acc<T>;
  Team<A> team(teams);
  team.Connect();
  const int64_t row = first_row + team.id();
  const auto [mean, variance] = LoadStatistics<A>(norm, row);
  const A rstd = RstdOf(norm, variance);

  Pair<A> sums{};
#pragma unroll 4
  for (int64_t column = team.lane() * N; column < norm.width; column += team.size() * N) {
    const auto x = LoadAt<T, N>(norm.x, row * norm.width + column);
    const auto dy = LoadAt<T, N>(norm.out_grad, row * norm.width + column);
    const auto scale = LoadScaleVector<T, N>(norm, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A g = dy[i] * scale[i];
      sums = {sums.first + g, sums.second + g * ((x[i] - mean) * rstd)};
    }
  }
  sums = team.Sum(sums);
  if (team.lane() == 0) {
    row_means[team.id()] = {norm.mean ? sums.first / norm.width : 0, sums.second / norm.width};
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kGenericColumnThreads)
    LayerNormGradColumns(LayerNormGrad norm, GenericGradPlan plan, int64_t first_row, int rows) {
  using A = Acc<T>;
  using Sums = Vector<A, N>;
  const int64_t split = blockIdx.x / plan.tiles;
  const int64_t column = (blockIdx.x % plan.tiles * blockDim.x + threadIdx.x) * N;
  if (column >= norm.width) return;

  A* partial = static_cast<A*>(plan.partials) + split * 2 * norm.width + column;
  const bool resumes = first_row > 0 && norm.wants_params();
  Sums scale_sums = resumes ? Sums::Load(partial) : Sums{};
  Sums bias_sums = resumes ? Sums::Load(partial + norm.width) : Sums{};
  const Sums scale = LoadScaleVector<T, N>(norm, column);

  for (int row = split; row < rows; row += plan.splits) {
    const int64_t offset = (first_row + row) * norm.width + column;
    const auto x = LoadAt<T, N>(norm.x, offset), dy = LoadAt<T, N>(norm.out_grad, offset);
    const Pair<A> statistics = LoadStatistics<A>(norm, first_row + row);
    const A rstd = RstdOf(norm, statistics.second);
    const Sums normalized = Sums::From([&](int i) { return (x[i] - statistics.first) * rstd; });
    scale_sums = Sums::From([&](int i) { return scale_sums[i] + dy[i] * normalized[i]; });
    bias_sums = Sums::From([&](int i) { return bias_sums[i] + dy[i]; });
    if (!norm.wants_x()) continue;

    const Pair<A> means = static_cast<const Pair<A>*>(plan.row_means)[row];
    const auto sum_grad = norm.sum_grad ? LoadAt<T, N>(norm.sum_grad, offset) : Vector<T, N>{};
    const auto x_grad = Vector<T, N>::From([&](int i) {
      return (dy[i] * scale[i] - means.first - normalized[i] * means.second) * rstd + sum_grad[i];
    });
    if (norm.x_grad) x_grad.Store(static_cast<T*>(norm.x_grad) + offset);
    if (norm.residual_grad) x_grad.Store(static_cast<T*>(norm.residual_grad) + offset);
  }

  if (!norm.wants_params()) return;
  scale_sums.Store(partial);
  bias_sums.Store(partial + norm.width);
}

template <typename T, int N>
Status LaunchBatches(const LayerNormGrad& norm, const GenericGradPlan& plan, const Queue& queue) {
  const Teams teams = PlanGenericRows(norm, queue.gpu);
  for (int64_t first = 0; first < norm.rows; first += kGenericBatch) {
    const int rows = Min(kGenericBatch, norm.rows - first);
    if (norm.wants_x()) {
      RETURN_IF_ERROR(LaunchKernel(LayerNormGradRowMeans<T, N>, GridOf(teams, rows), queue, norm,
                                   teams, first, static_cast<Pair<Acc<T>>*>(plan.row_means)));
    }
    RETURN_IF_ERROR(LaunchKernel(LayerNormGradColumns<T, N>,
                                 {plan.tiles * plan.splits, kGenericColumnThreads}, queue, norm,
                                 plan, first, rows));
  }
  return {};
}

}  // namespace

Status LaunchGeneric(const LayerNormGrad& norm, const Queue& queue) {
  Arena arena(queue.workspace);
  const GenericGradPlan plan = PlanGeneric(norm, queue.gpu, arena);
  RETURN_IF_ERROR(DispatchFloat(norm.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(
        norm.width, [&](auto size) { return LaunchBatches<T, size()>(norm, plan, queue); });
  }));
  return AddPartials(norm, plan.partials, plan.splits, queue);
}

}  // namespace paddle_ext::layer_norm
