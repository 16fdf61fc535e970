// What the linear layer's Hopper kernels share: 64 x 64 TMA boxes in shared memory, and the
// epilogue that stores a warpgroup's accumulators.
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

// Writes a warpgroup's 64 rows of accumulators to a matrix [rows, columns], from (first_row,
// first_column) on.
//
// A lane holds two adjacent columns in each 8. Neighbours swap, so that four lanes store 32 bytes.
template <typename T, int kCount>
DEVICE void StoreRounded(const float (&acc)[kCount], T* matrix, int rows, int columns,
                         int first_row, int first_column) {
  const int lane = threadIdx.x % kWarp, odd = lane % 2;
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float* values = acc + i / 2 * 8 + i % 2 * 2;
    const uint32_t left = NarrowPair<T>(values[0], values[1]),
                   right = NarrowPair<T>(values[4], values[5]);
    const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
    const int row = first_row + threadIdx.x % kWarpgroup / kWarp * 16 + i % 2 * 8 + lane / 4;
    const int column = first_column + i / 2 * 16 + odd * 8 + lane % 4 / 2 * 4;
    StoreIf(row < rows && column < columns, matrix + int64_t{row} * columns + column,
            odd ? uint2{other, right} : uint2{left, other});
  }
}

}  // namespace paddle_ext::linear
