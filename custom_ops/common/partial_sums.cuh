// How a thread block adds up partial rows in a fixed order.
//
// The block's threads form `depth` levels. Each thread of a level takes N adjacent columns, and the
// levels take the rows in turn. The first level then adds the sums of the others.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"

namespace paddle_ext {

class PartialSummer {
 public:
  static constexpr int kThreads = 128, kMaxDepth = 16;

  explicit PartialSummer(int64_t rows)
      : depth_(Min(NextPowerOfTwo(CeilDiv(rows, kInFlight)), kMaxDepth)) {}

  int depth() const { return depth_; }
  int64_t Blocks(int64_t columns, int each) const { return CeilDiv(columns, across() * each); }

  template <int N>
  DEVICE int64_t FirstColumn(int64_t block) const {
    return (block * across() + threadIdx.x % across()) * N;
  }

  // Whether Sum gives this thread the whole sum of its columns.
  DEVICE bool HasTotal() const { return threadIdx.x < across(); }

  // `partials` points to this thread's columns of the first row. Every thread of the block must
  // call this; one without columns passes a count of 0.
  template <typename A, int N>
  DEVICE Vector<A, N> Sum(const A* partials, int count, int64_t stride) const {
    using Sums = Vector<A, N>;
    __shared__ Sums by_thread[kThreads];
    Sums total{};
    const auto add = [&](const Sums& values) {
      total = Sums::From([&](int i) { return total[i] + values[i]; });
    };
    for (int row = threadIdx.x / across(); row < count; row += kInFlight * depth_) {
      Sums rows[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * depth_ < count) rows[i] = Sums::Load(partials + (row + i * depth_) * stride);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) add(rows[i]);
    }
    if (depth_ == 1) return total;
    by_thread[threadIdx.x] = total;
    __syncthreads();
    if (!HasTotal()) return total;
#pragma unroll 5
    for (int level = 1; level < depth_; ++level) add(by_thread[level * across() + threadIdx.x]);
    return total;
  }

 private:
  static constexpr int kInFlight = 9;  // At kMaxDepth, one round covers a row from each of 132 SMs.

  HOST_DEVICE int across() const { return kThreads / depth_; }

  int depth_;
};

}  // namespace paddle_ext
