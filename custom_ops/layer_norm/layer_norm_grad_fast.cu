// All three gradients of layer norm (see layer_norm.h) from one read of x and out_grad.
//
// Thread blocks are persistent. A team is the threads that share a row (layer_norm.h). Team t takes
// rows t, t + stride, ..., and each of its threads keeps the same two 16-byte vectors of columns
// throughout, so scale and the parameter sums stay in registers. cp.async brings the next row into
// shared memory, and a thread copies only what it will read itself, so that needs no barrier. On
// Hopper the row after that is prefetched into L2 in one piece, which memory serves better than
// more copies in flight. At the end a block adds its teams' sums into one partial row, and a second
// kernel adds those.
//
// The stride is a multiple of the vector size where the width is not, so that all of a team's rows
// have the same shift (window.cuh).
#include "layer_norm/team.cuh"
#include "layer_norm/window.cuh"

namespace paddle_ext::layer_norm {
namespace {

template <typename T, bool kRagged, int N = kVectorSize<T>>
DEVICE Vector<Acc<T>, N> LoadScale(const LayerNormGrad& norm, const Window<T, kRagged>& window) {
  if (!kRagged || !norm.scale)
    return LoadScaleVector<T, N>(norm, window.empty() ? 0 : window.column);
  return Vector<Acc<T>, N>::From([&](int i) {
    return window.holds(i) ? LoadAs<Acc<T>>(norm.param_dtype, norm.scale, window.column + i) : 0;
  });
}

// Copies a vector's first `count` elements, and zeros the rest. cp.async can do that too, but
// memcheck would report it as a read past the end.
template <typename T>
DEVICE void CopyAndPad(T* to, const T* from, int count) {
#pragma unroll 1
  for (int i = 0; i < kVectorSize<T>; ++i) to[i] = i < count ? from[i] : T{};
}

// Adds the sums of a block's teams, by column, into its row of partials. In shared memory they lie
// as [team][scale or bias][vector][lane][element], which is column order within one block.
template <typename T, bool kRagged>
DEVICE void WritePartials(const Vector<Acc<T>, kVectorSize<T>> (&sums)[2][kGradVectors], int width,
                          const Teams& teams, const Team<Acc<T>, true>& team, Acc<T>* shared,
                          Acc<T>* partials) {
  constexpr int N = kVectorSize<T>, V = kGradVectors, kStep = kRagged ? 1 : kVectorSize<Acc<T>>;
  using Run = Vector<Acc<T>, kStep>;
  const int run = teams.lanes * N, span = 2 * V * run;
  const int in_team = threadIdx.x - team.in_block() * teams.lanes;
#pragma unroll
  for (int part = 0; part < 2 * V; ++part) {
    Acc<T>* to = shared + team.in_block() * span + part * run + in_team * N;
    *reinterpret_cast<Vector<Acc<T>, N>*>(to) = sums[part / V][part % V];
  }
  __syncthreads();

  const int first_team = team.id() - team.in_block();
  const auto shift = [&](int other) { return ShiftOfRow<T, kRagged>(first_team + other, width); };
  for (int index = threadIdx.x * kStep; index < span; index += blockDim.x * kStep) {
    const int part = index / run;
    const int column = index + (part % V * teams.cluster + team.rank() - part) * run - shift(0);
    if (column < 0 || column >= width) continue;
    Run total{};
#pragma unroll 4
    for (int other = 0; other < teams.teams; ++other) {
      const Run values = Run::Load(shared + other * span + index - shift(0) + shift(other));
      total = Run::From([&](int i) { return total[i] + values[i]; });
    }
    total.Store(partials + (int64_t{team.cluster_id()} * 2 + part / V) * width + column);
  }
}

// kAdds is for the ops with a residual, which may have sum_grad and residual_grad.
template <typename T, bool kRagged, bool kAdds>
__global__ void __launch_bounds__(kMaxTeamLanes, 1)
    LayerNormGradFast(const __grid_constant__ LayerNormGrad norm, FastGradPlan plan, int stride,
                      Acc<T>* partials) {
  using A = Acc<T>;
  constexpr int N = kVectorSize<T>, V = kGradVectors, kTensors = kAdds ? 3 : 2;
  using Values = Vector<T, N>;
  extern __shared__ uint4 shared[];

  Team<A, true> team(plan);
  const int width = norm.width, shift = ShiftOfRow<T, kRagged>(team.id(), width);
  const int64_t step = int64_t{stride} * width;
  const int64_t end = team.id() < stride ? norm.rows * width : 0;
  Window<T, kRagged> windows[V];
#pragma unroll
  for (int v = 0; v < V; ++v) {
    windows[v] = Window<T, kRagged>::At((v * team.size() + team.lane()) * N - shift, width);
  }

  // A warp's slots are [tensor][vector][lane]. Rows are known by the offset of their start.
  uint4* slots = shared + threadIdx.x / kWarp * kTensors * V * kWarp + threadIdx.x % kWarp;
  const auto slot = [&](int tensor, int v) { return slots + (tensor * V + v) * kWarp; };
  const uint64_t policy = CachePolicy(plan.evicts_first);
  const auto fetch = [&](int64_t start) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int bytes = start < end ? windows[v].end * sizeof(T) : 0;
      const int64_t offset = bytes ? start + windows[v].column : 0;
      const auto copy = [&](int tensor, const void* from) {
        const T* data = static_cast<const T*>(from);
        if (kRagged && bytes && offset + N > end) {  // The tensor ends inside this vector.
          CopyAndPad(reinterpret_cast<T*>(slot(tensor, v)), data + offset, windows[v].end);
        } else {
          CopyAsync(slot(tensor, v), data + offset, bytes, policy);
        }
      };
      copy(0, norm.x);
      copy(1, norm.out_grad);
      if (kAdds && norm.sum_grad) copy(2, norm.sum_grad);
    }
    CommitCopies();
  };

  // One thread asks for its team's row, or for those of all its warp's teams.
  const bool prefetches = team.lane() == 0 && threadIdx.x % kWarp == 0;
  const int span = max(kWarp / plan.lanes, 1) * width;
  const auto prefetch = [&](int64_t start) {
    const int64_t first = start & -N, count = Min(span, end - first) & -N;
    if (count <= 0) return;
    PrefetchBytes(static_cast<const T*>(norm.x) + first, count * sizeof(T));
    PrefetchBytes(static_cast<const T*>(norm.out_grad) + first, count * sizeof(T));
    if (kAdds && norm.sum_grad)
      PrefetchBytes(static_cast<const T*>(norm.sum_grad) + first, count * sizeof(T));
  };

  int64_t row = team.id(), start = row * width;
  fetch(start);
  Pair<A> statistics = start < end ? LoadStatistics<A>(norm, row) : Pair<A>{0, 1};
  Vector<A, N> scale[V], column_sums[2][V] = {};
#pragma unroll
  for (int v = 0; v < V; ++v) scale[v] = LoadScale(norm, windows[v]);
  const A share = A{1} / width, centering = norm.mean ? share : 0;
  team.Connect();

  // The whole block makes the same number of iterations. Rows past the end arrive as zeros.
  for (int64_t left = norm.rows - (row - team.in_block()); left > 0;
       left -= stride, start += step) {
    const A rstd = RstdOf(norm, statistics.second), shift = -statistics.first * rstd;
    row += stride;
    statistics = start + step < end ? LoadStatistics<A>(norm, row) : Pair<A>{0, 1};
    WaitForCopies<0>();
#pragma unroll 1
    for (int i = 0; i < windows[0].begin; ++i) {  // The end of the row before.
      reinterpret_cast<T*>(slot(0, 0))[i] = reinterpret_cast<T*>(slot(1, 0))[i] = T{};
    }

    A normalized[V][N], g[V][N];
    Values sum_grad[V] = {};
    Pair<A> sums{};
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const Values x = Values::Load(slot(0, v)), dy = Values::Load(slot(1, v));
      if (kAdds && norm.sum_grad) sum_grad[v] = Values::Load(slot(2, v));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        normalized[v][i] = x[i] * rstd + shift;
        g[v][i] = dy[i] * scale[v][i];
        sums = {sums.first + g[v][i], sums.second + g[v][i] * normalized[v][i]};
        column_sums[0][v].words[i] += dy[i] * normalized[v][i];
        column_sums[1][v].words[i] += dy[i];
      }
    }
    fetch(start + step);
    if (prefetches) prefetch(start + 2 * step);
    if (!norm.wants_x()) continue;

    sums = team.Sum(sums);
    if (start >= end) continue;
    const A offset = -sums.first * centering * rstd, slope = -sums.second * share * rstd;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (windows[v].empty()) continue;
      const Values x_grad = Values::From([&](int i) {
        const A own = g[v][i] * rstd + (normalized[v][i] * slope + offset);
        return kAdds ? own + sum_grad[v][i] : own;
      });
      if (!kAdds || norm.x_grad) windows[v].Store(x_grad, static_cast<T*>(norm.x_grad) + start);
      if (kAdds && norm.residual_grad)
        windows[v].Store(x_grad, static_cast<T*>(norm.residual_grad) + start);
    }
  }

  LetNextKernelStart();
  WaitForCopies<0>();
  if (!norm.wants_params()) return;
  __syncthreads();
  WritePartials<T, kRagged>(column_sums, width, plan, team, reinterpret_cast<A*>(shared), partials);
}

// A cluster must lie within one GPC, so fewer may be resident than the number of SMs suggests.
template <typename Kernel>
Status LimitToResident(Kernel kernel, const Queue& queue, int at_least, FastGradPlan& plan) {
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
  FastGradPlan plan = PlanFast(norm, queue.gpu);
  RETURN_IF_ERROR(DispatchFloat(norm.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = kVectorSize<T>;
    const bool ragged = norm.width % N != 0;
    const auto kernel =
        norm.adds() ? ragged ? LayerNormGradFast<T, true, true> : LayerNormGradFast<T, false, true>
        : ragged    ? LayerNormGradFast<T, true, false>
                    : LayerNormGradFast<T, false, false>;
    RETURN_IF_ERROR(LimitToResident(kernel, queue, N, plan));
    int stride = plan.clusters * plan.teams;
    if (ragged && stride < norm.rows) stride -= stride % N;
    return LaunchKernel(kernel, GridOf(plan, plan.clusters, plan.shared_bytes), queue, norm, plan,
                        stride, static_cast<Acc<T>*>(queue.workspace));
  }));
  return AddPartials(norm, queue.workspace, plan.clusters, queue);
}

}  // namespace paddle_ext::layer_norm
