// out[i] = the sum over r of partials[r, i], for one or two runs of partial rows (partial_sums.h).
//
// The first blocks take the first run, and the others the second. partial_sums.cuh has the split of
// work within a block. The kernel starts early, behind the one whose sums it finishes.
#include "common/partial_sums.cuh"
#include "common/partial_sums.h"

namespace paddle_ext {
namespace {

struct Job : PartialRun {
  PartialSummer summer;
  int blocks;
};

template <typename T, int N>
__global__ void __launch_bounds__(PartialSummer::kThreads, 8) AddPartials(Job first, Job second) {
  const bool is_second = blockIdx.x >= first.blocks;
  const Job job = is_second ? second : first;
  const int64_t column = job.summer.FirstColumn<N>(blockIdx.x - is_second * first.blocks);
  const Acc<T>* partials = static_cast<const Acc<T>*>(job.partials) + column;
  WaitForPreviousKernel();

  const auto total =
      job.summer.Sum<Acc<T>, N>(partials, column < job.width ? job.count : 0, job.stride);
  if (!job.summer.HasTotal() || column >= job.width) return;
  T* out = static_cast<T*>(job.out) + column;
  const auto before = job.accumulate ? Vector<T, N>::Load(out) : Vector<T, N>{};
  Vector<T, N>::From([&](int i) { return total[i] + before[i]; }).Store(out);
}

Job JobFor(const PartialRun& run, int size) {
  const PartialSummer summer(run.count);
  return {run, summer, run.out ? static_cast<int>(summer.Blocks(run.width, size)) : 0};
}

}  // namespace

Status Launch(const PartialSums& sums, const Queue& queue) {
  int64_t sizes = 0;  // Its low bits are clear where those of every size are.
  for (const PartialRun& run : sums.runs) sizes |= run.stride | run.width;
  return DispatchFloat(sums.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<Acc<T>>(sizes, [&](auto size) {
      const Job first = JobFor(sums.runs[0], size), second = JobFor(sums.runs[1], size);
      Grid grid{first.blocks + second.blocks, PartialSummer::kThreads, 0, 1, Start::kEarly};
      // Asking for shared memory, which is never used, keeps a few long blocks from crowding onto
      // the SMs that become free first.
      const int per_sm = Max(CeilDiv(grid.blocks, queue.gpu.sm_count), 3);
      if (first.summer.depth() == PartialSummer::kMaxDepth && per_sm <= 4) {
        grid.shared_bytes = queue.gpu.shared_bytes / (per_sm + 1);
      }
      return LaunchKernel(AddPartials<T, size()>, grid, queue, first, second);
    });
  });
}

}  // namespace paddle_ext
