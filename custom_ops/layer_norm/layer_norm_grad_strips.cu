// All three gradients of layer norm (see layer_norm.h) in one launch, for tensors that fit in L2.
//
// At such sizes, partial sums and a second kernel cost more than a second read from L2. The
// parameters' gradients do not depend on the sums along a row, so the grid has two kinds of blocks,
// which run side by side. The first ones each take a strip of columns down all the rows, and finish
// scale_grad and bias_grad there. In the others, each team (layer_norm.h) makes one row of x_grad.
// The width is a whole number of 16-byte vectors.
//
// Large tensors come here when the parameters are frozen. There are then no strips, and short
// blocks keep the SMs more evenly busy than layer_norm_grad_fast.cu's persistent ones.
#include "layer_norm/team.cuh"

namespace paddle_ext::layer_norm {
namespace {

template <typename T>
DEVICE void SumStrip(const LayerNormGrad& norm, int strip_vectors) {
  using A = Acc<T>;
  constexpr int N = kVectorSize<T>, kInFlight = 4;
  using Values = Vector<T, N>;
  __shared__ A by_warp[kMaxTeamLanes / kWarp][2][kMaxStripVectors * N];
  const int width = norm.width, strip = strip_vectors * N, first = blockIdx.x * strip;
  const int offset = threadIdx.x % strip_vectors * N, down = blockDim.x / strip_vectors;
  const int rows = first + offset < width ? norm.rows : 0;

  A sums[2][N] = {};
  for (int row = threadIdx.x / strip_vectors; row < rows; row += kInFlight * down) {
    Values x[kInFlight], dy[kInFlight];
    Pair<A> statistics[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int inside = min(row + r * down, rows - 1), at = inside * width + first + offset;
      x[r] = Values::Load(static_cast<const T*>(norm.x) + at);
      dy[r] = Values::Load(static_cast<const T*>(norm.out_grad) + at);
      statistics[r] = LoadStatistics<A>(norm, inside);
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (row + r * down >= rows) break;
      const A rstd = RstdOf(norm, statistics[r].second), shift = -statistics[r].first * rstd;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums[0][i] += dy[r][i] * (x[r][i] * rstd + shift);
        sums[1][i] += dy[r][i];
      }
    }
  }

  for (int gap = strip_vectors; gap < kWarp; gap *= 2) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i)
      sums[i / N][i % N] += __shfl_xor_sync(~0u, sums[i / N][i % N], gap);
  }
  if (threadIdx.x % kWarp < strip_vectors) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i)
      by_warp[threadIdx.x / kWarp][i / N][offset + i % N] = sums[i / N][i % N];
  }
  __syncthreads();
  for (int index = threadIdx.x; index < 2 * strip; index += blockDim.x) {
    const int of_bias = index >= strip, column = index - of_bias * strip;
    A total = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) total += by_warp[warp][of_bias][column];
    void* out = of_bias ? norm.bias_grad : norm.scale_grad;
    if (out && first + column < width) StoreAs(norm.param_dtype, out, first + column, total);
  }
}

template <typename T>
DEVICE void DifferentiateRow(const LayerNormGrad& norm, const Teams& teams, int block) {
  using A = Acc<T>;
  constexpr int N = kVectorSize<T>, V = kStripsGradVectors;
  using Values = Vector<T, N>;
  Team<A> team(teams);
  const int64_t row = int64_t{block} * teams.teams + team.in_block();
  const int width = row < norm.rows ? norm.width : 0;
  const auto for_each = [&](auto body) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int column = (v * team.size() + team.lane()) * N;
      if (column < width) body(v, column, row * width + column);
    }
  };

  Values x[V], dy[V];
  for_each([&](int v, int, int64_t at) {
    x[v] = Values::Load(static_cast<const T*>(norm.x) + at);
    dy[v] = Values::Load(static_cast<const T*>(norm.out_grad) + at);
  });
  const Pair<A> statistics = LoadStatistics<A>(norm, width > 0 ? row : 0);
  const A rstd = RstdOf(norm, statistics.second), shift = -statistics.first * rstd;
  Pair<A> sums{};
  for_each([&](int v, int column, int64_t) {
    const auto scale = LoadScaleVector<T, N>(norm, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A g = dy[v][i] * scale[i];
      sums = {sums.first + g, sums.second + g * (x[v][i] * rstd + shift)};
    }
  });
  sums = team.Sum(sums);

  const A share = A{1} / static_cast<int>(norm.width);
  const A offset = norm.mean ? -sums.first * share * rstd : 0, slope = -sums.second * share * rstd;
  for_each([&](int v, int column, int64_t at) {
    const auto scale = LoadScaleVector<T, N>(norm, column);
    const Values sum_grad =
        norm.sum_grad ? Values::Load(static_cast<const T*>(norm.sum_grad) + at) : Values{};
    const Values x_grad = Values::From([&](int i) {
      return dy[v][i] * scale[i] * rstd + ((x[v][i] * rstd + shift) * slope + offset) + sum_grad[i];
    });
    if (norm.x_grad) x_grad.Store(static_cast<T*>(norm.x_grad) + at);
    if (norm.residual_grad) x_grad.Store(static_cast<T*>(norm.residual_grad) + at);
  });
}

template <typename T>
__global__ void __launch_bounds__(kMaxTeamLanes, 2)
    LayerNormGradStrips(const __grid_constant__ LayerNormGrad norm, StripsGradPlan plan) {
  if (blockIdx.x < plan.strips) return SumStrip<T>(norm, plan.strip_vectors);
  DifferentiateRow<T>(norm, plan, blockIdx.x - plan.strips);
}

}  // namespace

Status LaunchStrips(const LayerNormGrad& norm, const Queue& queue) {
  const StripsGradPlan plan = PlanStrips(norm, queue.gpu);
  const int64_t row_blocks = norm.wants_x() ? CeilDiv(norm.rows, plan.teams) : 0;
  return DispatchFloat(norm.dtype, [&](auto type) {
    return LaunchKernel(LayerNormGradStrips<decltype(type)>, GridOf(plan, plan.strips + row_blocks),
                        queue, norm, plan);
  });
}

}  // namespace paddle_ext::layer_norm
