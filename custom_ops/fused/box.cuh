// A box of a tensor in shared memory. TMA and cp.async fill it alike, with zeros for what lies
// outside the tensor, so a format describes its traffic once for both.
#pragma once

#include "common/tensor_core.cuh"

namespace paddle_ext {

// Planes of rows of bytes in global memory. Each row starts and ends on a 16-byte boundary.
struct View {
  const void* data;
  int64_t bytes, rows = 1, row_stride = bytes, planes = 1, plane_stride = rows * row_stride;
};

// Where a box starts in a View.
struct Corner {
  int byte, row = 0, plane = 0;
};

// Rows of 128 bytes are swizzled. A box of a matrix has no kPlanes_.
template <int kBytes_, int kRows_ = 1, int kPlanes_ = 0>
struct alignas(kBytes_ == 128 && kRows_ > 1 ? 1024 : 128) Box {
  static constexpr int kBytes = kBytes_, kRows = kRows_, kPlanes = Max(kPlanes_, 1);
  static constexpr bool kSwizzled = kBytes == 128 && kRows > 1, kOfMatrix = kPlanes_ == 0;

  uint8_t bytes[kPlanes * kRows * kBytes];

  // `row` counts on through the planes.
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

}  // namespace paddle_ext
