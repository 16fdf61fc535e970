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
template <typename T, bool kRagged, typename Index = int>
struct Window {
  static constexpr int N = kVectorSize<T>;
  Index column;
  int begin, end;

  static DEVICE Window At(Index column, Index width) {
    if (!kRagged) return {column, 0, column < width ? N : 0};
    return {column, static_cast<int>(max(-column, Index{0})),
            static_cast<int>(min(max(width - column, Index{0}), Index{N}))};
  }

  // The methods below need a window that is not empty.
  DEVICE bool empty() const { return end == 0; }
  DEVICE bool whole() const { return !kRagged || end - begin == N; }
  DEVICE bool holds(int i) const { return !kRagged || (i >= begin && i < end); }

  // Elements outside the row are zero.
  DEVICE Vector<T, N> Load(const T* row) const {
    return whole() ? Vector<T, N>::Load(row + column) : Gather(row);
  }

  // A parameter does not shift with the row, so its vectors are not aligned with the row's.
  template <typename P>
  DEVICE Vector<P, N> LoadParameter(const P* parameter) const {
    if (!kRagged) return Vector<P, N>::Load(parameter + column);
    if (!whole()) return Gather(parameter);
    return Vector<P, N>::From([&](int i) { return (parameter + column)[i]; });
  }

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

 private:
  template <typename P>
  DEVICE Vector<P, N> Gather(const P* from) const {
    return Vector<P, N>::From([&](int i) { return holds(i) ? (from + column)[i] : P{}; });
  }
};

template <typename T, typename Body>
auto DispatchRagged(int64_t width, Body body) {
  return DispatchBool(width % kVectorSize<T> != 0, body);
}

}  // namespace paddle_ext::layer_norm
