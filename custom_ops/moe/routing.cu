// Sends tokens to their experts and combines the results (routing.h).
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

// Each warp takes a run of consecutive slots. It counts them, and then numbers its expert's.
__global__ void __launch_bounds__(kSortThreads) NumberSlots(SortSlots job) {
  constexpr int kWarps = kSortThreads / kWarp;
  __shared__ int2 by_warp[kWarps];
  const int expert = blockIdx.x, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t run = CeilDiv(job.slots, kSortThreads) * kWarp, first = warp * run;
  const int64_t end = Min(first + run, job.slots);
  int lower = 0, own = 0;
#pragma unroll 8
  for (int64_t slot = first + lane; slot < end; slot += kWarp) {
    lower += job.ExpertAt(slot) < expert, own += job.ExpertAt(slot) == expert;
  }
  lower = WarpSum(lower), own = WarpSum(own);
  if (lane == 0) by_warp[warp] = {lower, own};
  __syncthreads();
  int row = WarpSum(by_warp[lane].x + (lane < warp ? by_warp[lane].y : 0));
  if (threadIdx.x == kSortThreads - 1) job.ends[expert] = row + own;
  for (int64_t slot = first + lane; slot - lane < end; slot += kWarp) {
    const bool is_own = slot < end && job.ExpertAt(slot) == expert;
    const unsigned lanes = __ballot_sync(~0u, is_own);
    if (is_own) job.Place(slot, row + __popc(lanes & ((1u << lane) - 1)));
    row += __popc(lanes);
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
      const float weight = !inside ? NAN : job.weights ? job.weights[slot] : 1;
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

Status Launch(const SortSlots& job, const Queue& queue) {
  return LaunchKernel(NumberSlots, {job.experts, kSortThreads}, queue, job);
}

Status Launch(const MoeDispatch& job, const Queue& queue) {
  int* choices = static_cast<int*>(queue.workspace);
  const Grid warps{CeilDiv(job.tokens, kChooseThreads / kWarp), kChooseThreads};
  RETURN_IF_ERROR(LaunchKernel(ChooseExperts, warps, queue, job, choices));
  RETURN_IF_ERROR(Launch(SortOf(job, choices), queue));
  return LaunchForEachVector<Scatter>(job, queue);
}

Status Launch(const MoeCombine& job, const Queue& queue) {
  return LaunchForEachVector<Gather>(job, queue);
}

}  // namespace paddle_ext::moe
