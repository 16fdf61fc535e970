// out[m, width] = T(left[m, rank] @ right[width, rank]^T) under dropout's mask; or out += that.
//
// A warp makes 16 rows by 64 columns with mma.sync, and a block's warps lie below each other. Both
// factors are small, so their fragments come straight from the caches. The rows of `right` are
// dealt to the four fragments of each 32 columns so that a lane's results are one run of the mask:
//
//   column of `out`           8t + 0, 1    8t + 2, 3    8t + 4, 5    8t + 6, 7
//   columns 2t, 2t + 1 of     fragment 0   fragment 1   fragment 2   fragment 3
//
// The order of the ranks within a step does not matter, so a lane loads four adjacent ones.
#include "common/launch.cuh"
#include "common/tensor_core.cuh"
#include "lora/lora.h"

namespace paddle_ext::lora {
namespace {

constexpr int kWarps = 8, kRuns = 2, kColumns = 32 * kRuns;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, 3)
    MaskedUpdateKernel(const __grid_constant__ MaskedUpdate job, unsigned across) {
  const unsigned lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int64_t row = (int64_t{blockIdx.x / across} * kWarps + threadIdx.x / kWarp) * 16 + g;
  const int64_t first = int64_t{blockIdx.x % across} * kColumns;
  WaitForPreviousKernel();
  const uint64_t seed = *job.mask.seed;

  float acc[4 * kRuns][4] = {};
#pragma unroll 1
  for (int rank = 4 * t; rank < job.rank; rank += kRankStep) {
    const auto load = [&](const Rows& factor, int64_t line, int64_t lines) {
      return Integers<uint32_t, 2>::Load(factor.At<T>(Min(line, lines - 1), rank));
    };
    const auto upper = load(job.left, row, job.m), lower = load(job.left, row + 8, job.m);
    const uint32_t a[] = {upper.at[0], lower.at[0], upper.at[1], lower.at[1]};
#pragma unroll
    for (int f = 0; f < 4 * kRuns; ++f) {
      const int64_t column = first + f / 4 * 32 + g / 2 * 8 + f % 4 * 2 + g % 2;
      Mma<T>(acc[f], a, load(job.right, column, job.width).at);
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kRuns; ++i) {
    const int half = i / kRuns, run = i % kRuns;
    const int64_t line = row + 8 * half, column = first + 32 * run + 8 * t;
    if (line >= job.m || column >= job.width) continue;
    const int64_t index = line * job.width + column;
    const Mask::Run kept = job.mask.At(seed, index / Mask::kRun);
    auto values = Vector<T, 8>::From([&](int j) { return acc[4 * run + j / 2][2 * half + j % 2]; });
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) values.words[pair] &= kept.PairBits(pair);
    T* out = static_cast<T*>(job.out) + index;
    if (job.accumulate) {
      const auto held = Vector<T, 8>::Load(out);
      values = Vector<T, 8>::From([&](int j) { return held[j] + values[j]; });
    }
    values.Store(out);
  }
}

}  // namespace

Status Launch(const MaskedUpdate& job, const Queue& queue) {
  const int64_t across = CeilDiv(job.width, kColumns);
  const Grid grid{across * CeilDiv(job.m, 16 * kWarps), kWarps * kWarp, 0, 1, Start::kEarly};
  return DispatchHalf(job.dtype, [&](auto type) {
    return LaunchKernel(MaskedUpdateKernel<decltype(type)>, grid, queue, job, unsigned(across));
  });
}

}  // namespace paddle_ext::lora
