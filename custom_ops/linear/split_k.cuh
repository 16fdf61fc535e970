// The partial sums of LinearKernel::kFusedWgradBias, and the kernel that adds up their splits.
//
// A split tile's sums are stored as wgmma holds them, so that a warp writes 512 adjacent bytes at a
// time: [rows / 16, columns / 8, lane, 4]. A lane's four values are two adjacent columns of two
// rows that are eight apart. The kernel's first blocks take the tiles, and the others the bias;
// partial_sums.cuh has the split of work within a block.
#pragma once

#include "common/partial_sums.cuh"
#include "linear/tiles.cuh"

namespace paddle_ext::linear {

template <int kCount>
DEVICE void StorePartialTile(const float (&sums)[kCount], float* tile) {
  float* own = tile + threadIdx.x / kWarp * kWarp * kCount + threadIdx.x % kWarp * 4;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    Vector<float, 4>::From([&](int j) { return sums[i + j]; }).Store(own + i * kWarp);
  }
}

template <typename T, int kRows, int kColumns>
__global__ void __launch_bounds__(PartialSummer::kThreads, 8)
    ReduceSplits(const __grid_constant__ LinearV2Grad linear,
                 const __grid_constant__ LinearPlan plan, PartialSummer summer, int weight_blocks) {
  constexpr int kSize = kRows * kColumns;
  const bool is_bias = blockIdx.x >= weight_blocks;
  const int first = summer.FirstColumn<4>(blockIdx.x - is_bias * weight_blocks);
  T* pairs[2] = {};  // Where the first two values go, and the last two. Null past the edge.
  if (!is_bias) {
    const TilePosition tile(linear, plan, plan.whole_tiles + first / kSize);
    const int warp = first % kSize / (16 * kColumns), lane = first / 4 % kWarp;
    const int64_t row = tile.down * kRows + warp * 16 + lane / 4, width = linear.weight_stride();
    const int column = tile.across * kColumns + first % (16 * kColumns) / 128 * 8 + lane % 4 * 2;
    for (int i = 0; i < 2; ++i) {
      if (row + 8 * i < linear.weight_rows() && column < width) {
        pairs[i] = static_cast<T*>(linear.weight_grad) + (row + 8 * i) * width + column;
      }
    }
  } else if (first < linear.n) {
    for (int i = 0; i < 2; ++i) pairs[i] = static_cast<T*>(linear.bias_grad) + first + 2 * i;
  }
  WaitForPreviousKernel();

  const auto total = summer.Sum<float, 4>((is_bias ? plan.bias_sums : plan.weight_sums) + first,
                                          pairs[0] ? plan.splits : 0,
                                          is_bias ? linear.n : plan.split_tiles() * kSize);
  for (int i = 0; i < 2; ++i) {
    if (!pairs[i] || !summer.HasTotal()) continue;
    Vector<T, 2>::From([&](int j) { return total[2 * i + j]; }).Store(pairs[i]);
  }
}

template <typename T, int kRows, int kColumns>
Status LaunchReduceSplits(const LinearV2Grad& linear, const LinearPlan& plan, const Queue& queue) {
  const PartialSummer summer(plan.splits);
  const int weight_blocks = summer.Blocks(plan.split_tiles() * kRows * kColumns, 4);
  const Grid grid{weight_blocks + summer.Blocks(linear.n, 4), PartialSummer::kThreads, 0, 1,
                  Start::kEarly};
  return LaunchKernel(ReduceSplits<T, kRows, kColumns>, grid, queue, linear, plan, summer,
                      weight_blocks);
}

}  // namespace paddle_ext::linear
