// Reorders the input features of a layer whose weight has its rows in another order (act-order):
//
//   gather    to[o, i, j] = from[o, permutation[i], j]
//   scatter   to[o, permutation[i], j] = from[o, i, j], which is the gather's inverse and gradient
//
// Both tensors are row-major [outer, size, inner]. An index outside [0, size) gathers NaN, and
// scatters nothing. A thread takes one (i, j) in kRows consecutive values of o.
#pragma once

#include <cmath>

#include "common/gpu.h"
#include "common/numbers.h"

namespace paddle_ext::weight_only {

struct Permute {
  static constexpr int kRows = 8;

  Dtype dtype;
  bool scatters;
  int64_t outer, size, inner;
  const int32_t* permutation;
  const void* from;
  void* to;
  bool accumulate = false;  // Adds to what `to` holds.

  int64_t threads() const { return CeilDiv(outer, kRows) * size * inner; }
};

template <typename T>
struct PermuteRows {
  Permute job;

  HOST_DEVICE void operator()(int64_t thread) const {
    const int64_t width = job.size * job.inner, first = thread / width * Permute::kRows;
    const int64_t own = thread % width, i = job.inner == 1 ? own : own / job.inner;
    const int64_t index = job.permutation[i], other = own + (index - i) * job.inner;
    const bool is_valid = index >= 0 && index < job.size;
    if (job.scatters && !is_valid) return;
    const T* from = static_cast<const T*>(job.from) + first * width;
    T* to = static_cast<T*>(job.to) + first * width;
    const int64_t source = job.scatters ? own : other, target = job.scatters ? other : own;
    const int rows = Min(job.outer - first, Permute::kRows);
    T values[Permute::kRows];  // All the loads are in flight before the first store.
    for (int row = 0; row < Permute::kRows; ++row) {
      values[row] = is_valid && row < rows ? from[row * width + source] : Narrow<T>(NAN);
    }
    for (int row = 0; row < Permute::kRows; ++row) {
      if (row >= rows) break;
      T& result = to[row * width + target];
      result = job.accumulate ? Narrow<T>(Widen(result) + Widen(values[row])) : values[row];
    }
  }
};

inline const KernelName kPermuteKernel{"permute"};

inline Choice Choose(const Permute&, const Gpu&) { return {kPermuteKernel}; }

void RunOnCpu(const Permute& job);
Status Launch(const Permute& job, const Queue& queue);

}  // namespace paddle_ext::weight_only
