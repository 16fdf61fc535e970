// The small kernels of loss.h, which have one value for each row of x. One block lists the rows, a
// thread for each row in turn, and one block adds up the losses, in fp64.
#include "common/elementwise.cuh"
#include "common/ptx.cuh"
#include "loss/loss.h"

namespace paddle_ext {

template Status Launch(const Elementwise<loss::MoveRows>&, const Queue&);
template Status Launch(const Elementwise<loss::ScaleGrad>&, const Queue&);

namespace loss {
namespace {

constexpr int kThreads = kWarp * kWarp;

__global__ void __launch_bounds__(kThreads) ListKernel(ListRows job) {
  __shared__ int counts[kWarp];
  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  int64_t listed = 0;
  for (int64_t first = 0; first < job.labels.size; first += kThreads) {
    const int64_t row = first + threadIdx.x;
    const bool is_listed = row < job.labels.size && !job.labels.IsIgnored(row);
    const int through_lane = WarpInclusiveSum(is_listed);
    __syncthreads();
    if (lane == kWarp - 1) counts[warp] = through_lane;
    __syncthreads();
    const int before_warp = WarpSum(lane < warp ? counts[lane] : 0);
    if (is_listed) job.rows[listed + before_warp + through_lane - 1] = row;
    listed += WarpSum(counts[lane]);
  }
  for (int64_t i = listed + threadIdx.x; i < job.labels.size; i += kThreads) job.rows[i] = -1;
  if (threadIdx.x == 0) *job.count = listed;
}

template <typename A>
__global__ void __launch_bounds__(kThreads) SumKernel(SumLosses job) {
  __shared__ double sums[kWarp];
  double sum = 0;
  for (int64_t i = threadIdx.x; i < job.size; i += kThreads) {
    sum += static_cast<const A*>(job.losses)[i];
  }
  sum = WarpSum(sum);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = WarpSum(sums[threadIdx.x % kWarp]);
  if (threadIdx.x == 0) *static_cast<A*>(job.out) = sum / (job.count ? Max(*job.count, 1) : 1);
}

}  // namespace

Status Launch(const ListRows& job, const Queue& queue) {
  return LaunchKernel(ListKernel, {1, kThreads}, queue, job);
}

Status Launch(const SumLosses& job, const Queue& queue) {
  return DispatchWide(job.dtype, [&](auto type) {
    return LaunchKernel(SumKernel<decltype(type)>, {1, kThreads}, queue, job);
  });
}

}  // namespace loss
}  // namespace paddle_ext
