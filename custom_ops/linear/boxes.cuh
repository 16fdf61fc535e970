// What the linear layer's Hopper kernels share: 64 x 64 TMA boxes in shared memory, their column
// sums, and the epilogue that stores weight_grad's accumulators as split-K partial sums.
#pragma once

#include "common/launch.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "linear/plan.h"

namespace paddle_ext::linear {

struct alignas(1024) Box {
  uint8_t bytes[kBoxSide * 128];

  // The wgmma descriptor for the slice-th 16 values of K, with the box as a K-major or MN-major
  // operand.
  DEVICE uint64_t Along(int slice) const {
    return SwizzledDescriptor(SharedAddress(bytes)) + 2 * slice;
  }
  DEVICE uint64_t Down(int slice) const {
    return SwizzledDescriptor(SharedAddress(bytes), sizeof(Box)) + 128 * slice;
  }
};

inline Status MapBoxes(CUtensorMap* map, const void* data, int64_t rows, int64_t columns) {
  return MakeTensorMap(map, data, {{columns, 2, kBoxSide}, {rows, columns * 2, kBoxSide}}, true);
}

// One warp's sums down the columns of boxes. A lane takes 8 columns of every fourth row.
template <typename T>
class BoxColumnSums {
 public:
  DEVICE void Add(const Box& box) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 4
    for (int row = 0; row < kBoxSide; row += 4) {
      const auto values = Vector<T, 8>::Load(box.bytes + Swizzled(row + lane / 8, lane % 8));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[i] += values[i];
    }
  }

  DEVICE void Store(float* row, int first, int width) {
    const int lane = threadIdx.x % kWarp, column = first + lane * 8;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums_[i] += __shfl_xor_sync(~0u, sums_[i], 8);
      sums_[i] += __shfl_xor_sync(~0u, sums_[i], 16);
    }
    if (lane < 8 && column < width) {
      Vector<float, 8>::From([&](int i) { return sums_[i]; }).Store(row + column);
    }
  }

 private:
  float sums_[8] = {};
};

// Writes a warpgroup's tile of W_grad, from (first_k, first_n) on, in the weight's own layout.
template <int kCount>
DEVICE void StoreWeightSums(const float (&acc)[kCount], const LinearGrad& linear, int first_k,
                            int first_n, float* sums) {
  const int lane = threadIdx.x % kWarp, k_end = linear.k, n_end = linear.n;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int k = first_k + threadIdx.x % kWarpgroup / kWarp * 16 + i % 4 / 2 * 8 + lane / 4;
    const int n = first_n + i / 4 * 8 + lane % 4 * 2;
    if (k >= k_end || n >= n_end) continue;
    if (linear.transpose_weight) {
      sums[n * k_end + k] = acc[i], sums[(n + 1) * k_end + k] = acc[i + 1];
    } else {
      *reinterpret_cast<float2*>(sums + k * n_end + n) = {acc[i], acc[i + 1]};
    }
  }
}

}  // namespace paddle_ext::linear
