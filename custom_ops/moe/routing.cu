// Sends tokens to their experts and combines the results (MoeDispatch and MoeCombine in routing.h).
//
// A warp chooses one token's experts. A block for each expert then numbers its slots in order,
// which is a stable counting sort, and rows move with a thread for each vector.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "moe/routing.h"

namespace paddle_ext::moe {
namespace {

constexpr int kChooseThreads = 128, kSortThreads = 1024;

template <typename Value>
DEVICE Value WarpMax(Value value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = max(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

__global__ void __launch_bounds__(kChooseThreads) ChooseExperts(MoeDispatch job, int* choices) {
  const int64_t token = (int64_t{blockIdx.x} * kChooseThreads + threadIdx.x) / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= job.tokens) return;
  const float* logits = job.logits + token * job.experts;
  float top = -INFINITY, total = 0;
  for (int e = lane; e < job.experts; e += kWarp) top = max(top, logits[e]);
  top = WarpMax(top);
  for (int e = lane; e < job.experts; e += kWarp) total += expf(logits[e] - top);
  total = WarpSum(total);
  const auto probability = [&](int e) { return expf(logits[e] - top) / total; };

  float* weights = job.weights + token * job.top_k;
  float chosen = 0;
  uint64_t previous = 0;
  for (int j = 0; j < job.top_k; ++j) {
    uint64_t best = 0;
    for (int e = lane; e < job.experts; e += kWarp) {
      const uint64_t key = RoutingKey(job.bias ? probability(e) + job.bias[e] : logits[e], e);
      if (j == 0 || key < previous) best = max(best, key);
    }
    previous = WarpMax(best);
    const float weight = probability(ExpertOf(previous));
    chosen += weight;
    if (lane == j % kWarp) choices[token * job.top_k + j] = ExpertOf(previous), weights[j] = weight;
  }
  for (int j = lane; j < job.top_k && job.normalize; j += kWarp) weights[j] /= chosen;
}

// The sum of `value` over the threads before this one, and over all of them.
DEVICE int2 BlockScan(int value) {
  __shared__ int by_warp[kSortThreads / kWarp];
  const int through = WarpInclusiveSum(value);
  __syncthreads();
  if (threadIdx.x % kWarp == kWarp - 1) by_warp[threadIdx.x / kWarp] = through;
  __syncthreads();
  const int total = by_warp[threadIdx.x % kWarp];
  return {WarpSum(threadIdx.x % kWarp < threadIdx.x / kWarp ? total : 0) + through - value,
          WarpSum(total)};
}

// Each thread takes a run of consecutive slots.
__global__ void __launch_bounds__(kSortThreads) SortSlots(MoeDispatch job, const int* choices) {
  const int expert = blockIdx.x;
  const int64_t run = CeilDiv(job.slots(), kSortThreads), first = threadIdx.x * run;
  const int64_t end = Min(first + run, job.slots());
  int lower = 0, own = 0;
  for (int64_t slot = first; slot < end; ++slot) {
    lower += choices[slot] < expert, own += choices[slot] == expert;
  }
  const int start = BlockScan(lower).y;
  const auto [before, count] = BlockScan(own);
  if (threadIdx.x == 0) job.prefix_sum[expert] = start + count;
  for (int64_t slot = first, row = start + before; slot < end; ++slot) {
    if (choices[slot] == expert) job.rows[slot] = row++;
  }
}

template <typename T, int N>
struct Scatter {
  MoeDispatch job;

  DEVICE void operator()(int64_t index) const {
    const int64_t token = index * N / job.width, column = index * N - token * job.width;
    const auto values = Vector<T, N>::Load(static_cast<const T*>(job.x) + index * N);
    for (int j = 0; j < job.top_k; ++j) {
      values.Store(static_cast<T*>(job.sorted) + job.rows[token * job.top_k + j] * job.width +
                   column);
    }
  }
};

// A row outside `sorted` gives NaN.
template <typename T, int N>
struct Gather {
  MoeCombine job;

  DEVICE void operator()(int64_t index) const {
    const int64_t token = index * N / job.width, column = index * N - token * job.width;
    float sums[N] = {};
#pragma unroll 4
    for (int64_t slot = token * job.top_k; slot < (token + 1) * job.top_k; ++slot) {
      const int64_t row = job.rows[slot];
      const bool inside = row >= 0 && row < job.sorted_rows;
      Vector<T, N> values{};
      if (inside)
        values = values.Load(static_cast<const T*>(job.sorted) + row * job.width + column);
      const float weight = inside ? job.weights[slot] : NAN;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
    }
    Vector<T, N>::From([&](int i) { return sums[i]; }).Store(static_cast<T*>(job.out) + index * N);
  }
};

template <template <typename, int> class Body, typename Job>
Status LaunchForEachVector(const Job& job, const Queue& queue) {
  return DispatchHalf(job.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(job.width, [&](auto size) {
      return LaunchForEach(job.tokens * job.width / size, queue, Body<T, size()>{job});
    });
  });
}

}  // namespace

Status Launch(const MoeDispatch& job, const Queue& queue) {
  int* choices = static_cast<int*>(queue.workspace);
  const Grid warps{CeilDiv(job.tokens, kChooseThreads / kWarp), kChooseThreads};
  RETURN_IF_ERROR(LaunchKernel(ChooseExperts, warps, queue, job, choices));
  RETURN_IF_ERROR(LaunchKernel(SortSlots, {job.experts, kSortThreads}, queue, job, choices));
  return LaunchForEachVector<Scatter>(job, queue);
}

Status Launch(const MoeCombine& job, const Queue& queue) {
  return LaunchForEachVector<Gather>(job, queue);
}

}  // namespace paddle_ext::moe
