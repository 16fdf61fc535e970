// A TMA box: a rectangular part of a tensor, copied to shared memory. The mma.sync mainloop fills
// the same boxes with cp.async, and both write zeros for what lies outside the tensor. So a format
// describes its loads once, for both mainloops.
#pragma once

#include "common/tensor_core.cuh"

namespace paddle_ext::quantized_gemm {

// A tensor in global memory, as planes of rows of bytes. Rows start and end on 16-byte boundaries.
struct View {
  const void* data;
  int64_t bytes, rows = 1, row_stride = bytes, planes = 1, plane_stride = rows * row_stride;
};

// Where a box starts in a View.
struct Corner {
  int byte, row = 0, plane = 0;
};

// Rows of 128 bytes get TMA's 128-byte swizzle. A box of a 2-D tensor leaves kPlanes_ at 0.
template <int kBytes_, int kRows_ = 1, int kPlanes_ = 0>
struct alignas(kBytes_ == 128 && kRows_ > 1 ? 1024 : 128) Box {
  static constexpr int kBytes = kBytes_, kRows = kRows_, kPlanes = Max(kPlanes_, 1);
  static constexpr bool kSwizzled = kBytes == 128 && kRows > 1, kOfMatrix = kPlanes_ == 0;

  uint8_t bytes[kPlanes * kRows * kBytes];

  // Rows are numbered through all the planes.
  DEVICE const uint8_t* At(unsigned row, unsigned byte) const {
    return bytes + (kSwizzled ? Swizzled(row, byte / 16) + byte % 16 : row * kBytes + byte);
  }

  DEVICE uint32_t Address(unsigned row, unsigned byte) const {
    return SharedAddress(At(row, byte));
  }

  template <typename Value>
  DEVICE Value Read(unsigned index, unsigned row = 0) const {
    return *reinterpret_cast<const Value*>(At(row, index * sizeof(Value)));
  }
};

}  // namespace paddle_ext::quantized_gemm
