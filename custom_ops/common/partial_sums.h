// The last step of a sum that was split over thread blocks: their partial rows, added in order.
#pragma once

#include "common/gpu.h"

namespace paddle_ext {

// out[i] = the sum over r < count of partials[r * stride + i].
// A run whose `out` is null is skipped.
struct PartialRun {
  const void* partials;
  int64_t count, stride, width;
  void* out;
  bool accumulate = false;  // Adds to what out holds.
};

// `dtype` is that of the outs, and the partials have its accumulator's.
struct PartialSums {
  Dtype dtype;
  PartialRun runs[2];
};

Status Launch(const PartialSums& sums, const Queue& queue);

}  // namespace paddle_ext
