// A row seen through aligned 16-byte vectors. When the width is not whole vectors (kRagged), a row
// may start inside one: its columns shift by that much, and the two end vectors are masked.
#pragma once

#include "common/vector.cuh"

namespace paddle_ext::layer_norm {

template <typename T, bool kRagged>
DEVICE int ShiftOfRow(int64_t row, int64_t width) {
  return kRagged ? (row * width) & (kVectorSize<T> - 1) : 0;
}

// The vector that starts at `column`. Its elements [begin, end) lie in the row.
template <typename T, bool kRagged>
struct Window {
  static constexpr int N = kVectorSize<T>;
  int column, begin, end;

  static DEVICE Window At(int column, int width) {
    if (!kRagged) return {column, 0, column < width ? N : 0};
    return {column, max(-column, 0), min(max(width - column, 0), N)};
  }

  // The methods below need a window that is not empty.
  DEVICE bool empty() const { return end == 0; }
  DEVICE bool whole() const { return !kRagged || end - begin == N; }
  DEVICE bool holds(int i) const { return !kRagged || (i >= begin && i < end); }

  DEVICE void Store(const Vector<T, N>& values, T* row) const {
    if (whole()) {
      values.Store(row + column);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (holds(i)) (row + column)[i] = Narrow<T>(values[i]);
      }
    }
  }
};

}  // namespace paddle_ext::layer_norm
