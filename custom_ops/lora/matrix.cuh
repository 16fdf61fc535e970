// An Adapter as the kernels of a pass see it. They are so short that their own length counts, so it
// has 32-bit sizes, and only two dtypes: fp32, and the kernel's T.
#pragma once

#include "lora/lora.h"

namespace paddle_ext::lora {

struct Matrix {
  void* data;
  unsigned width, rank, row_stride, rank_stride;
  int64_t matrix_stride;
  float scale;
  bool is_fp32, accumulate;

  Matrix() = default;
  explicit Matrix(const Adapter& a)
      : data(a.data),
        width(a.width),
        rank(a.rank),
        row_stride(a.row_stride),
        rank_stride(a.rank_stride),
        matrix_stride(a.matrix_stride),
        scale(a.scale),
        is_fp32(a.dtype == Dtype::kFloat32),
        accumulate(a.accumulate) {}

  HOST_DEVICE bool is_rank_first() const { return rank_stride != 1; }
  DEVICE bool Has(unsigned row, unsigned column) const { return row < width && column < rank; }

  template <typename Stored>
  DEVICE Stored& At(unsigned group, unsigned row, unsigned column) const {
    Stored* own = static_cast<Stored*>(data) + group * matrix_stride;
    return own[uint64_t{row} * row_stride + column * rank_stride];
  }

  // Calls `body(Stored{})` with the type of the elements.
  template <typename T, typename Body>
  DEVICE void Visit(Body body) const {
    is_fp32 ? body(float{}) : body(T{});
  }
};

}  // namespace paddle_ext::lora
