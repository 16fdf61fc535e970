// Chooses int8 or int4 levels for a float weight[K, N] that keep its layer's outputs.
//
// With the inputs' Hessian H = R R^T for an upper triangular R, the output error of E = W - Q is
// |R^T E|^2. Row i of that is R[i, i] * (E[i] + the sum over j < i of feedback[i, j] * E[j]), where
// feedback[i, j] = R[j, i] / R[i, i]. So each row in turn is rounded with that sum added, which is
// GPTQ's error feedback (Frantar et al., arXiv:2210.17323), and its own rounding error counts
// R[i, i]^2 times: its `importance`. The scales are searched first, under those weights. As they
// are then fixed, the rows can take any `order`, and the result needs no permutation.
//
// Columns are independent, and all tensors are row-major. A thread searches one group of one
// column. The rows are then rounded in blocks: a GEMM gives a block the feedback of all those
// before it, and a thread takes one column through the block.
#pragma once

#include <cmath>

#include "common/gpu.h"
#include "common/numbers.h"

namespace paddle_ext::calibration {

struct Levels {
  Dtype half;  // The scales are values of this dtype.
  int bits;
  bool has_zero_points, is_per_channel;
  int64_t k, n, group_rows;
  const float* weight;
  float* scales;        // [groups, N]
  int8_t* zero_points;  // The same, and zeros for a format that has none.

  HOST_DEVICE float lowest() const { return -(1 << (bits - 1)); }
  HOST_DEVICE float highest() const { return (1 << (bits - 1)) - 1; }
  HOST_DEVICE float Clamped(float level) const {
    return level > lowest() ? (level < highest() ? level : highest()) : lowest();
  }

  static HOST_DEVICE float Reciprocal(float scale) { return fabsf(scale) > 1e-37f ? 1 / scale : 0; }
};

// Tries scales that span from 110% of a group's range down, each with the two nearest zero points.
struct SearchScales : Levels {
  static constexpr int kScales = 16;

  const float* importance;

  HOST_DEVICE int64_t count() const { return CeilDiv(k, group_rows) * n; }
  HOST_DEVICE void operator()(int64_t index) const {
    has_zero_points ? Search<2 * kScales>(index) : Search<kScales>(index);
  }

 private:
  template <int kCount>
  HOST_DEVICE void Search(int64_t index) const {
    const int64_t first = index / n * group_rows, end = Min(first + group_rows, k);
    const float* column = weight + index % n;
    float low = 0, high = 0;
    for (int64_t row = first; row < end; ++row) {
      low = fminf(low, column[row * n]), high = fmaxf(high, column[row * n]);
    }
    // A scale's sign is free, so the largest weight takes the side that has one more level.
    const float steps = highest() - lowest();
    const float whole =
        has_zero_points ? high / steps - low / steps : (high > -low ? high : low) / lowest();
    float tried[kCount], reciprocals[kCount], zeros[kCount], errors[kCount] = {};
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float scale = whole * (1.1f - i % kScales * (is_per_channel ? 0.05f : 0.1f / 3));
      tried[i] =
          half == Dtype::kFloat16 ? Widen(Narrow<Half>(scale)) : Widen(Narrow<BFloat16>(scale));
      reciprocals[i] = Reciprocal(tried[i]);
      const float below = floorf(-0.5f - (high / 2 + low / 2) * reciprocals[i]);
      zeros[i] = has_zero_points ? Clamped(below + i / kScales) : 0;
    }
    for (int64_t row = first; row < end; ++row) {
      const float value = column[row * n], counts = importance[row];
      SIMD for (int i = 0; i < kCount; ++i) {
        const float level = Clamped(rintf(value * reciprocals[i] + zeros[i]));
        const float error = (level - zeros[i]) * tried[i] - value;
        errors[i] += counts * error * error;
      }
    }
    float least = errors[0], scale = tried[0], zero = zeros[0];
    UNROLL
    for (int i = 1; i < kCount; ++i) {
      if (errors[i] < least || least != least) least = errors[i], scale = tried[i], zero = zeros[i];
    }
    scales[index] = scale, zero_points[index] = zero;
  }
};

// Rounds up to kRows rows, from the `first` in the order. Their rows of `errors` come with the
// feedback of all earlier blocks, and leave with their own errors.
struct RoundBlock : Levels {
  static constexpr int kRows = 64;

  const int32_t* order;
  const float* feedback;  // [K, K], and
  float* errors;          // [K, N], both in the order.
  int8_t* levels;
  int64_t first;

  // Takes `count` columns, at most kLanes, from `column` on.
  template <int kLanes>
  HOST_DEVICE void Run(int64_t column, int count) const {
    float own[kRows][kLanes];
    for (int i = 0; i < Min(kRows, k - first); ++i) {
      const int64_t row = Clamp(order[first + i], 0, k - 1), group = row / group_rows * n + column;
      const float* shares = feedback + (first + i) * k + first;
      float *error = errors + (first + i) * n + column, sums[kLanes] = {};
      for (int j = 0; j < i; ++j) {
        SIMD for (int lane = 0; lane < kLanes; ++lane) sums[lane] += shares[j] * own[j][lane];
      }
      for (int lane = 0; lane < kLanes; ++lane) own[i][lane] = 0;
      for (int lane = 0; lane < count; ++lane) {
        const float value = weight[row * n + column + lane], scale = scales[group + lane];
        const float zero = zero_points[group + lane];
        const float level =
            Clamped(rintf((value + error[lane] + sums[lane]) * Reciprocal(scale) + zero));
        levels[row * n + column + lane] = level;
        error[lane] = own[i][lane] = value - (level - zero) * scale;
      }
    }
  }

  HOST_DEVICE void operator()(int64_t column) const { Run<1>(column, 1); }
};

inline const KernelName kSearchKernel{"search scales"}, kRoundKernel{"round with feedback"};

inline Choice Choose(const SearchScales&, const Gpu&) { return {kSearchKernel}; }
inline Choice Choose(const RoundBlock&, const Gpu&) { return {kRoundKernel}; }

void RunOnCpu(const SearchScales& job);
void RunOnCpu(const RoundBlock& job);

Status Launch(const SearchScales& job, const Queue& queue);
Status Launch(const RoundBlock& job, const Queue& queue);

}  // namespace paddle_ext::calibration
