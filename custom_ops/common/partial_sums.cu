// Adds partial rows (partial_sums.h). A block's threads stand `down` deep, taking the rows in turn,
// and the rest across, N columns each. The kernel starts early, behind the one that it finishes.
#include "common/launch.cuh"
#include "common/partial_sums.h"
#include "common/ptx.cuh"
#include "common/vector.cuh"

namespace paddle_ext {
namespace {

constexpr int kThreads = 128, kMaxDown = 16;
constexpr int kInFlight = 9;  // At full depth, one round covers a row from each of 132 SMs.

struct Job : PartialRun {
  int down, blocks;
};

template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 8) AddPartials(Job first, Job second) {
  using Sums = Vector<Acc<T>, N>;
  __shared__ Sums by_thread[kThreads];
  const bool is_second = blockIdx.x >= first.blocks;
  const Job job = is_second ? second : first;
  const int across = kThreads / job.down, level = threadIdx.x / across;
  const int64_t column =
      (int64_t{blockIdx.x - is_second * first.blocks} * across + threadIdx.x % across) * N;
  const int count = column < job.width ? job.count : 0;
  const Acc<T>* partials = static_cast<const Acc<T>*>(job.partials) + column;
  Sums total{};
  const auto add = [&](const auto& values) {
    total = Sums::From([&](int i) { return total[i] + values[i]; });
  };
  WaitForPreviousKernel();

  for (int row = level; row < count; row += kInFlight * job.down) {
    Sums rows[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (row + i * job.down < count)
        rows[i] = Sums::Load(partials + (row + i * job.down) * job.stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) add(rows[i]);
  }
  if (job.down > 1) {
    by_thread[threadIdx.x] = total;
    __syncthreads();
  }
  if (level > 0 || column >= job.width) return;
#pragma unroll 5
  for (int other = 1; other < job.down; ++other) add(by_thread[other * across + threadIdx.x]);
  if (job.addend) add(Vector<T, N>::Load(static_cast<const T*>(job.addend) + column % job.period));
  Vector<T, N>::From([&](int i) { return total[i]; }).Store(static_cast<T*>(job.out) + column);
}

Job JobFor(const PartialRun& run, int size) {
  const int down = Min(NextPowerOfTwo(CeilDiv(run.count, kInFlight)), kMaxDown);
  return {run, down, run.out ? static_cast<int>(CeilDiv(run.width, kThreads / down * size)) : 0};
}

}  // namespace

Status Launch(const PartialSums& sums, const Queue& queue) {
  int64_t sizes = 0;  // Its low bits are clear where those of every size are.
  for (const PartialRun& run : sums.runs) sizes |= run.stride | run.width | run.period;
  return DispatchFloat(sums.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<Acc<T>>(sizes, [&](auto size) {
      const Job first = JobFor(sums.runs[0], size), second = JobFor(sums.runs[1], size);
      Grid grid{first.blocks + second.blocks, kThreads, 0, 1, Start::kEarly};
      // Shared memory that is never used keeps a few deep blocks from crowding onto the same SMs.
      const int per_sm = Max(CeilDiv(grid.blocks, queue.gpu.sm_count), 3);
      if (first.down == kMaxDown && per_sm <= 4)
        grid.shared_bytes = queue.gpu.shared_bytes / (per_sm + 1);
      return LaunchKernel(AddPartials<T, size()>, grid, queue, first, second);
    });
  });
}

}  // namespace paddle_ext
