// All three gradients of layer norm (see layer_norm.h) from one read of x and out_grad.
//
// Blocks are persistent. Team t takes rows t, t + stride, ..., and each of its threads keeps the
// same two 16-byte vectors of columns throughout, so scale and the parameter sums stay in
// registers. Rows arrive through a ring in shared memory, several ahead. A thread copies only what
// it will read itself, so the ring needs no barrier. At the end a block adds its teams' sums into
// one partial row, and a second kernel adds those.
//
// A width that is not whole vectors still moves in aligned vectors. The stride is a multiple of
// the vector size, so all of a team's rows start equally far into a vector: the team shifts its
// columns by that much, and masks the two ends.
#include "common/column_sum.h"
#include "layer_norm/team.cuh"

namespace paddle_ext {
namespace {

// One of a thread's vectors: elements [begin, end) of it lie in the row.
template <typename T>
struct Window {
  static constexpr int N = kVectorSize<T>;
  int column, begin, end;

  DEVICE Window() {}
  DEVICE Window(int column, int width)
      : column(column), begin(max(-column, 0)), end(min(max(width - column, 0), N)) {}

  DEVICE bool whole() const { return begin == 0 && end == N; }
  DEVICE bool holds(int i) const { return i >= begin && i < end; }

  DEVICE void Store(const Vector<T, N>& values, void* tensor, int64_t row_start) const {
    T* to = static_cast<T*>(tensor) + row_start + column;
    if (whole()) return values.Store(to);
    if (end == 0) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (holds(i)) to[i] = Narrow<T>(values[i]);
    }
  }

  DEVICE Vector<Acc<T>, N> LoadScale(const LayerNormGrad& norm) const {
    if (!norm.scale || (whole() && column % N == 0)) {
      return LoadParameter<T, N>(norm, norm.scale, column, 1);
    }
    return Vector<Acc<T>, N>::From([&](int i) {
      return holds(i) ? LoadAs<Acc<T>>(norm.param_dtype, norm.scale, column + i) : 0;
    });
  }
};

// Adds the sums of a block's teams, by column, into `partial`. In shared memory a team's sums lie
// as [vector][lane][element], which is column order when the cluster is one block.
template <typename T>
DEVICE void WritePartial(const Acc<T> (&sums)[kBackwardVectors][kVectorSize<T>], int width,
                         const Teams& teams, const Team<Acc<T>>& team, Acc<T>* shared,
                         Acc<T>* partial) {
  constexpr int N = kVectorSize<T>;
  const int run = teams.lanes * N, span = kBackwardVectors * run;
#pragma unroll
  for (int v = 0; v < kBackwardVectors; ++v) {
    Vector<Acc<T>, N>::From([&](int i) {
      return sums[v][i];
    }).Store(shared + team.in_block() * span + v * run + threadIdx.x % teams.lanes * N);
  }
  __syncthreads();

  const auto shift = [&](int other) { return (team.id() - team.in_block() + other) * width % N; };
  for (int index = threadIdx.x; index < span; index += blockDim.x) {
    const int v = index >= run;
    const int column = index + (v * (teams.cluster - 1) + team.rank()) * run - shift(0);
    if (column < 0 || column >= width) continue;
    Acc<T> total = 0;
#pragma unroll 4
    for (int other = 0; other < teams.teams; ++other) {
      total += shared[other * span + index - shift(0) + shift(other)];
    }
    partial[column] = total;
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxTeamLanes, 1)
    FastBackward(const __grid_constant__ LayerNormGrad norm, Teams teams, int stride,
                 Acc<T>* partials) {
  using A = Acc<T>;
  constexpr int N = kVectorSize<T>, V = kBackwardVectors;
  using Values = Vector<T, N>;
  extern __shared__ uint4 ring[];  // [tensor][stage][vector][thread]
  LetNextKernelStart();

  Team<A> team(teams);
  const int width = norm.width, shift = team.id() * width % N;
  const int64_t rows = team.id() < stride ? norm.rows : 0;
  Window<T> windows[V];
#pragma unroll
  for (int v = 0; v < V; ++v) windows[v] = {(v * team.size() + team.lane()) * N - shift, width};

  const auto slot = [&](int tensor, int stage, int v) {
    return ring + ((tensor * kBackwardStages + stage) * V + v) * blockDim.x + threadIdx.x;
  };
  const auto fetch = [&](int tensor, const void* from, int stage, int64_t row) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int bytes = row < rows ? windows[v].end * sizeof(T) : 0;
      const int64_t offset = bytes ? row * width + windows[v].column : 0;
      CopyAsync<16>(slot(tensor, stage, v), static_cast<const T*>(from) + offset, bytes);
    }
  };
  const auto fetch_row = [&](int stage, int64_t row) {
    fetch(0, norm.x, stage, row);
    fetch(1, norm.out_grad, stage, row);
    if (norm.sum_grad) fetch(2, norm.sum_grad, stage, row);
    CommitCopies();
  };
  const auto statistics_of = [&](int64_t row) {
    return row < rows ? LoadStatistics<A>(norm, row) : Pair<A>{0, 1};
  };

#pragma unroll
  for (int stage = 0; stage < kBackwardStages; ++stage) {
    fetch_row(stage, team.id() + stage * stride);
  }
  Pair<A> statistics = statistics_of(team.id());
  Vector<A, N> scale[V];
#pragma unroll
  for (int v = 0; v < V; ++v) scale[v] = windows[v].LoadScale(norm);
  A scale_sums[V][N] = {}, bias_sums[V][N] = {};
  const A share = A{1} / width;
  team.Connect();

  // The whole block makes the same number of trips. Rows past the end arrive as zeros.
  int stage = 0;
  for (int64_t row = team.id(); row - team.in_block() < norm.rows; row += stride) {
    const A mean = statistics.first, rstd = RstdOf(norm, statistics.second);
    statistics = statistics_of(row + stride);
    WaitForCopies<kBackwardStages - 1>();
    for (int i = 0; i < windows[0].begin; ++i) {  // The end of the row before.
      reinterpret_cast<T*>(slot(0, stage, 0))[i] = reinterpret_cast<T*>(slot(1, stage, 0))[i] = T{};
    }

    A normalized[V][N], g[V][N];
    Values sum_grad[V] = {};
    Pair<A> sums{};
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const Values x = Values::Load(slot(0, stage, v)), dy = Values::Load(slot(1, stage, v));
      if (norm.sum_grad) sum_grad[v] = Values::Load(slot(2, stage, v));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        normalized[v][i] = (x[i] - mean) * rstd;
        g[v][i] = dy[i] * scale[v][i];
        sums = {sums.first + g[v][i], sums.second + g[v][i] * normalized[v][i]};
        scale_sums[v][i] += dy[i] * normalized[v][i];
        bias_sums[v][i] += dy[i];
      }
    }
    fetch_row(stage, row + kBackwardStages * stride);
    stage = stage + 1 == kBackwardStages ? 0 : stage + 1;
    if (!norm.wants_x()) continue;

    sums = team.Sum(sums);
    if (row >= rows) continue;
    const A offset = norm.mean ? sums.first * share : 0, slope = sums.second * share;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const Values x_grad = Values::From([&](int i) {
        return (g[v][i] - offset - normalized[v][i] * slope) * rstd + sum_grad[v][i];
      });
      if (norm.x_grad) windows[v].Store(x_grad, norm.x_grad, row * width);
      if (norm.residual_grad) windows[v].Store(x_grad, norm.residual_grad, row * width);
    }
  }

  WaitForCopies<0>();
  if (!norm.wants_params()) return;
  __syncthreads();
  A* shared = reinterpret_cast<A*>(ring);
  A* partial = partials + int64_t{team.cluster_id()} * 2 * width;
  if (norm.scale_grad) WritePartial<T>(scale_sums, width, teams, team, shared, partial);
  if (norm.bias_grad) {
    WritePartial<T>(bias_sums, width, teams, team, shared + blockDim.x * V * N, partial + width);
  }
}

// Clusters cannot straddle the GPU's groups of SMs, so fewer may be resident than SMs suggest.
template <typename Kernel>
Status LimitToResident(Kernel kernel, const Queue& queue, int at_least, FastBackwardPlan& plan) {
  if (plan.cluster == 1) return {};
  const Grid grid = GridOf(plan, plan.clusters, plan.shared_bytes);
  RETURN_IF_ERROR(AllowSharedMemory(kernel, grid, queue));
  int resident;
  RETURN_IF_ERROR(
      ToStatus(cudaOccupancyMaxActiveClusters(&resident, kernel, LaunchConfig(grid, queue).get())));
  plan.clusters = Min(plan.clusters, Max(resident, at_least));
  return {};
}

}  // namespace

Status LaunchFast(const LayerNormGrad& norm, const Queue& queue) {
  FastBackwardPlan plan = PlanFast(norm, queue.gpu);
  RETURN_IF_ERROR(DispatchFloat(norm.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = kVectorSize<T>;
    RETURN_IF_ERROR(LimitToResident(FastBackward<T>, queue, N, plan));
    int stride = plan.clusters * plan.teams;
    if (norm.width % N != 0 && stride < norm.rows) stride -= stride % N;
    return LaunchKernel(FastBackward<T>, GridOf(plan, plan.clusters, plan.shared_bytes), queue,
                        norm, plan, stride, static_cast<Acc<T>*>(queue.workspace));
  }));
  if (!norm.wants_params()) return {};
  return Launch(PartialSums{norm.param_dtype,
                            plan.clusters,
                            norm.width,
                            2,
                            queue.workspace,
                            {norm.scale_grad, norm.bias_grad}},
                queue);
}

}  // namespace paddle_ext
