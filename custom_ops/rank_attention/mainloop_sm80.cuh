// The mainloop (tile_gemm.cuh) for every GPU. A block is one warpgroup, which fetches a step and
// multiplies an earlier one in turn, with an engine of engines.cuh. Three blocks share an SM, and
// fill each other's waits.
#pragma once

#include "rank_attention/tile_gemm.cuh"

namespace paddle_ext::rank_attention {

template <typename Engine, typename Job>
class MainloopSm80 {
 public:
  using Element = typename Engine::Element;
  static constexpr int kRows = Engine::kRows, kColumns = Engine::kColumns, kStages = 3;
  static constexpr bool kIsPersistent = false;

  struct Shared {
    Stage<Element, kRows, Job::kDepthLastInA> a[kStages];
    Stage<Element, kColumns, Job::kDepthLastInB> b[kStages];
    int rows[kRows];
  };

  DEVICE MainloopSm80(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

  template <typename Fetch>
  DEVICE void Accumulate(int depth, Fetch fetch) {
    constexpr int kStep = kStepDepth<Element>, kLead = (kStages - 1) * kStep;
    int fill = 0;
#pragma unroll 1
    for (int ahead = 0; ahead < depth + kLead; ahead += kStep) {
      WaitForCopies<kStages - 2>();
      __syncthreads();
      if (ahead < depth) fetch(shared_.a[fill], shared_.b[fill], ahead);
      CommitCopies();
      fill = fill + 1 == kStages ? 0 : fill + 1;
      if (ahead >= kLead) engine_.Step(shared_.a[fill], shared_.b[fill]);
    }
    __syncthreads();
  }

  DEVICE void Store(Target<Element> target, int row) {
    constexpr int N = kVectorSize<Element>;
    if (threadIdx.x < kRows) shared_.rows[threadIdx.x] = row;
    __syncthreads();
    // Or the compiler works out every address before the job's loop, and spills them.
    asm volatile("" : "+r"(target.width), "+r"(target.first_column));
    bool has_nan = false;
    engine_.ForEachRun([&](int r, int column, const Element* values) {
      if (shared_.rows[r] < 0 || column >= target.columns_left()) return;
      Element* to = target.RowAt(shared_.rows[r]) + column;
#pragma unroll
      for (int i = 0; i < N; ++i) has_nan |= Job::kRecomputes && isnan(values[i]);
      if (target.width % N == 0) {
        return Vector<Element, N>::From([&](int i) { return values[i]; }).Store(to);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (column + i < target.columns_left()) to[i] = values[i];
      }
    });
    engine_ = {};
    if constexpr (Job::kRecomputes) {
      if (!__syncthreads_or(has_nan)) return;
      for (int r = threadIdx.x / kWarp; r < kRows; r += kFetchThreads / kWarp) {
        RecomputeNans<kColumns>(job_, target, shared_.rows[r]);
      }
    }
    __syncthreads();
  }

 private:
  const Job& job_;
  Shared& shared_;
  Engine engine_;
};

template <typename Engine, typename Job>
__global__ void __launch_bounds__(kFetchThreads, 3) GemmSm80(const __grid_constant__ Job job) {
  using Gemm = MainloopSm80<Engine, Job>;
  extern __shared__ uint4 stages[];
  Gemm gemm(job, *reinterpret_cast<typename Gemm::Shared*>(stages));
  job(gemm);
}

template <typename Engine, typename Job>
Status LaunchSm80(const Job& job, int64_t blocks, const Queue& queue) {
  const Grid grid{blocks, kFetchThreads, sizeof(typename MainloopSm80<Engine, Job>::Shared)};
  return LaunchKernel(GemmSm80<Engine, Job>, grid, queue, job);
}

}  // namespace paddle_ext::rank_attention
