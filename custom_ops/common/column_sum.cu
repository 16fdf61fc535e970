// out[c] = sum over r of matrix[r, c], for a row-major matrix.
//
// A thread block takes a tile of columns and every `splits`-th group of rows. Its threads form a
// grid that is `lanes` threads wide. With several splits, a second kernel adds their partial sums.
#include "common/column_sum.h"
#include "common/launch.cuh"
#include "common/partial_sums.h"
#include "common/ptx.cuh"
#include "common/vector.cuh"

namespace paddle_ext {
namespace {

template <typename T, int N>
__global__ void __launch_bounds__(kColumnSumThreads, 2)
    SumSplits(ColumnSum sum, ColumnSumPlan plan, Acc<T>* partials) {
  constexpr int kWarps = kColumnSumThreads / kWarp, kInFlight = 8;
  __shared__ Acc<T> warp_totals[kWarps][kWarp * N];
  LetNextKernelStart();

  const int64_t tile = blockIdx.x % plan.tiles, split = blockIdx.x / plan.tiles;
  const int lane = threadIdx.x % plan.lanes, depth = kColumnSumThreads / plan.lanes;
  const int64_t first_column = tile * plan.lanes * N, column = first_column + lane * N;
  const int64_t rows = column < sum.width ? sum.rows : 0, step = plan.splits * depth;

  Acc<T> totals[N] = {};
  for (int64_t row = split * depth + threadIdx.x / plan.lanes; row < rows;
       row += kInFlight * step) {
    const T* from = static_cast<const T*>(sum.matrix) + row * sum.width + column;
    Vector<T, N> values[kInFlight] = {};
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (row + r * step < rows) values[r] = Vector<T, N>::Load(from + r * step * sum.width);
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
#pragma unroll
      for (int i = 0; i < N; ++i) totals[i] += values[r][i];
    }
  }

#pragma unroll
  for (int i = 0; i < N; ++i) {
    for (int gap = plan.lanes; gap < kWarp; gap *= 2) {
      totals[i] += __shfl_xor_sync(~0u, totals[i], gap);
    }
    warp_totals[threadIdx.x / kWarp][threadIdx.x % kWarp * N + i] = totals[i];
  }
  __syncthreads();
  const int64_t own = first_column + threadIdx.x;
  if (threadIdx.x >= plan.lanes * N || own >= sum.width) return;
  Acc<T> total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += warp_totals[warp][threadIdx.x];
  if (plan.splits > 1) {
    partials[split * sum.width + own] = total;
  } else {
    if (sum.accumulate) total += LoadAs<Acc<T>>(sum.out_dtype, sum.out, own);
    StoreAs(sum.out_dtype, sum.out, own, total);
  }
}

}  // namespace

Status Launch(const ColumnSum& sum, const Queue& queue) {
  const ColumnSumPlan plan = Plan(sum, queue.gpu);
  RETURN_IF_ERROR(DispatchFloat(sum.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(sum.width, [&](auto size) {
      return LaunchKernel(SumSplits<T, size()>, {plan.tiles * plan.splits, kColumnSumThreads},
                          queue, sum, plan, static_cast<Acc<T>*>(queue.workspace));
    });
  }));
  if (plan.splits == 1) return {};
  const PartialRun splits{queue.workspace, plan.splits, sum.width,
                          sum.width,       sum.out,     sum.accumulate};
  return Launch(PartialSums{sum.out_dtype, {splits}}, queue);
}

}  // namespace paddle_ext
