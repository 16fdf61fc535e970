// Sums down the columns of a matrix, in a fixed order: bias and scale gradients.
#pragma once

#include "common/gpu.h"

namespace paddle_ext {

// out[width] = the sum of the rows of matrix[rows, width].
struct ColumnSum {
  Dtype dtype;
  int64_t rows, width;
  const void* matrix;
  void* out;
  Dtype out_dtype = dtype;
  bool accumulate = false;  // Adds to what out holds.
};

// A thread block sums one split of the rows, over a tile of columns that is `lanes` vectors wide.
struct ColumnSumPlan {
  int lanes;
  int64_t tiles, splits, workspace_bytes;
};

inline constexpr int kColumnSumThreads = 512;

inline ColumnSumPlan Plan(const ColumnSum& sum, const Gpu& gpu) {
  const int vector = kVectorBytes / SizeOf(sum.dtype);
  const int64_t accesses = sum.width % vector == 0 ? sum.width / vector : sum.width;
  // A matrix of few rows is bound by launch latency. Narrow tiles fill enough SMs without splitting
  // the rows, which saves the second launch.
  const bool is_short = sum.rows <= 1024;
  const int lanes = Min(NextPowerOfTwo(accesses), is_short ? 4 : kWarp);
  const int64_t tiles = Max(CeilDiv(accesses, lanes), 1);
  const int64_t useful_splits = is_short ? 1 : CeilDiv(sum.rows, 4 * kColumnSumThreads / lanes);
  const int64_t splits = Clamp(2 * gpu.sm_count / tiles, 1, useful_splits);
  return {lanes, tiles, splits,
          splits > 1 ? splits * sum.width * SizeOf(AccumulatorOf(sum.dtype)) : 0};
}

inline const KernelName kColumnSumKernel{"column sum"};

inline Choice Choose(const ColumnSum& sum, const Gpu& gpu) {
  return {kColumnSumKernel, Plan(sum, gpu).workspace_bytes};
}

void RunOnCpu(const ColumnSum& sum);
Status Launch(const ColumnSum& sum, const Queue& queue);

}  // namespace paddle_ext
