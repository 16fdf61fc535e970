// One line of logits[lines, stride] for each block (loss.h):
//
//   loss = log(sum) + peak - logits[label]      where sum = the sum of exp(logits - peak)
//   logits = T((exp(logits - peak) / sum - onehot(label)) * weight)
//
// The threads take vectors in turn, and each keeps a running peak and sum. A line of a large
// vocabulary is longer than an SM's shared memory, so each thread keeps its first vectors there for
// the second sweep, and reads the rest again, from L2.
#include <cfloat>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "loss/loss.h"

namespace paddle_ext::loss {
namespace {

constexpr int kMostThreads = 1024, kInFlight = 4;

DEVICE float Exp(float value) { return __expf(value); }
DEVICE double Exp(double value) { return exp(value); }

// The sum of exp(value - peak) over some values. NaN reaches the sum, and not the peak.
template <typename A>
struct Powers {
  // Not -Inf, so that logits of -Inf count for nothing.
  A peak = std::is_same_v<A, float> ? -FLT_MAX : -DBL_MAX, sum = 0;

  DEVICE void Raise(A new_peak) { sum *= Exp(peak - new_peak), peak = new_peak; }

  // Every lane gets the same result.
  DEVICE void JoinWarp() {
    A highest = peak;
    for (int step = kWarp / 2; step > 0; step /= 2) {
      highest = fmax(highest, __shfl_xor_sync(~0u, highest, step));
    }
    Raise(highest);
    sum = WarpSum(sum);
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads)
    SoftmaxLossKernel(const __grid_constant__ SoftmaxLoss job, int held_vectors) {
  using A = Acc<T>;
  using Values = Vector<T, N>;
  extern __shared__ __align__(16) uint8_t shared[];
  __shared__ A peaks[kWarp], sums[kWarp];
  Values* const held = reinterpret_cast<Values*>(shared);
  Values* const line = reinterpret_cast<Values*>(job.logits.At<T>(blockIdx.x, 0));
  const int64_t row = job.rows[blockIdx.x], label = row < 0 ? -1 : job.labels[row];
  const int vectors = row < 0 ? 0 : job.classes / N;
  const bool is_valid = label >= 0 && label < job.classes;
  const A target = is_valid ? Widen(*job.logits.At<T>(blockIdx.x, label)) : NAN;

  // Calls body(values, index) for each of the thread's vectors, with several loads in flight.
  const auto sweep = [&](auto load, auto body) {
    for (int first = threadIdx.x; first < vectors; first += kInFlight * blockDim.x) {
      Values values[kInFlight];
#pragma unroll
      for (int i = 0, index = first; i < kInFlight; ++i, index += blockDim.x) {
        if (index < vectors) values[i] = load(index);
      }
#pragma unroll
      for (int i = 0, index = first; i < kInFlight; ++i, index += blockDim.x) {
        if (index < vectors) body(values[i], index);
      }
    }
  };

  Powers<A> own;
  sweep([&](int index) { return line[index]; },
        [&](const Values& values, int index) {
          if (index < held_vectors) held[index] = values;
          A peak = own.peak;
#pragma unroll
          for (int i = 0; i < N; ++i) peak = fmax(peak, values[i]);
          own.Raise(peak);
#pragma unroll
          for (int i = 0; i < N; ++i) own.sum += Exp(values[i] - peak);
        });
  own.JoinWarp();
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) peaks[threadIdx.x / kWarp] = own.peak, sums[threadIdx.x / kWarp] = own.sum;
  __syncthreads();
  Powers<A> whole;
  if (lane < blockDim.x / kWarp) whole.peak = peaks[lane], whole.sum = sums[lane];
  whole.JoinWarp();
  if (threadIdx.x == 0 && row >= 0 && job.losses) {
    static_cast<A*>(job.losses)[row] = log(whole.sum) + (whole.peak - target);
  }
  if (!job.writes_grad) return;

  const A weight = is_valid ? job.weights.Of<A>(row) : NAN, factor = weight / whole.sum;
  const A at_label = (Exp(target - whole.peak) / whole.sum - 1) * weight;
  sweep([&](int index) { return index < held_vectors ? held[index] : line[index]; },
        [&](const Values& values, int index) {
          const int own_label = is_valid ? int(label) - index * N : -1;
          Values::From([&](int i) {
            return i == own_label ? at_label : Exp(values[i] - whole.peak) * factor;
          }).Store(line + index);
        });
  for (int index = vectors + threadIdx.x; index < job.logits.stride / N; index += blockDim.x) {
    Values{}.Store(line + index);
  }
}

}  // namespace

Status Launch(const SoftmaxLoss& job, const Queue& queue) {
  return DispatchFloat(job.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(job.classes | job.logits.stride, [&](auto size) {
      const int64_t vectors = job.classes / size(), vector_bytes = sizeof(T) * size();
      const int threads = Clamp(RoundUp(CeilDiv(vectors, kInFlight), kWarp), kWarp, kMostThreads);
      const int held =
          job.writes_grad ? Min(vectors, queue.gpu.dynamic_shared_bytes() / vector_bytes) : 0;
      return LaunchKernel(SoftmaxLossKernel<T, size()>,
                          {job.lines, threads, int(held * vector_bytes)}, queue, job, held);
    });
  });
}

}  // namespace paddle_ext::loss
