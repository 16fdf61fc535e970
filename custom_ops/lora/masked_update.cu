// out[m, width] = T(left[m, rank] @ right[width, rank]^T) under dropout's mask; or out += that.
//
// A warp makes 32 rows by 64 columns with mma.sync, and a block's warps lie below each other. Both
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

constexpr int kWarps = 4, kRows = 32, kRuns = 2, kColumns = 32 * kRuns, kBlockRows = kWarps * kRows;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    MaskedUpdateKernel(const __grid_constant__ MaskedUpdate job, unsigned across) {
  const unsigned lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const unsigned width = job.width, first = blockIdx.x % across * kColumns,
                 down = blockIdx.x / across;
  WaitForPreviousKernel();
  const auto [group, first_row, m] = job.groups
                                         ? Bands{job.groups, kBlockRows}.At(down)
                                         : Bands::Band{0, down * kBlockRows, unsigned(job.m)};
  const unsigned row = first_row + threadIdx.x / kWarp * kRows + g, own = group * width;
  if (row - g >= m) return;
  const uint64_t seed = *job.mask.seed;

  float acc[kRows / 16][4 * kRuns][4] = {};
#pragma unroll 1
  for (unsigned rank = 4 * t; rank < unsigned(job.rank); rank += kRankStep) {
    const auto load = [&](const Rows& factor, unsigned line, unsigned lines) {
      const uint64_t index = uint64_t{min(line, lines - 1)} * unsigned(factor.stride) + rank;
      return Integers<uint32_t, 2>::Load(static_cast<const T*>(factor.data) + index);
    };
    Integers<uint32_t, 2> left[kRows / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) left[i] = load(job.left, row + 8 * i, m);
#pragma unroll
    for (int f = 0; f < 4 * kRuns; ++f) {
      const auto right =
          load(job.right, own + first + f / 4 * 32 + g / 2 * 8 + f % 4 * 2 + g % 2, own + width);
#pragma unroll
      for (int i = 0; i < kRows / 8; i += 2) {
        const uint32_t a[] = {left[i].at[0], left[i + 1].at[0], left[i].at[1], left[i + 1].at[1]};
        Mma<T>(acc[i / 2][f], a, right.at);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kRows / 8 * kRuns; ++i) {
    const int octet = i / kRuns, run = i % kRuns;
    const unsigned line = row + 8 * octet, column = first + 32 * run + 8 * t;
    if (line >= m || column >= width) continue;
    const uint64_t index = uint64_t{line} * (width / Mask::kRun) + column / Mask::kRun;
    const Mask::Run kept = job.mask.At(seed, index);
    auto values = Vector<T, 8>::From(
        [&](int j) { return acc[octet / 2][4 * run + j / 2][octet % 2 * 2 + j % 2]; });
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) values.words[pair] &= kept.PairBits(pair);
    T* out = static_cast<T*>(job.out) + index * Mask::kRun;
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
  const int64_t down =
      job.groups ? Bands{job.groups, kBlockRows}.count() : CeilDiv(job.m, kBlockRows);
  const Grid grid{across * down, kWarps * kWarp, 0, 1, Start::kEarly};
  return DispatchHalf(job.dtype, [&](auto type) {
    return LaunchKernel(MaskedUpdateKernel<decltype(type)>, grid, queue, job, unsigned(across));
  });
}

}  // namespace paddle_ext::lora
