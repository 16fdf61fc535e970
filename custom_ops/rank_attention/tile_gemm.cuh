// A GEMM for one thread block, on gathered rows: acc[kRows, kColumns] += A @ B.
//
// cp.async brings the operands into a ring of stages in shared memory, 64 bytes of K (the depth) in
// each step. They keep the layout that they have in global memory, K-major or MN-major.
//
// A job says what to multiply, and a mainloop (mainloop_sm80.cuh or mainloop_sm90.cuh) does it.
// A job has:
//
//   kDepthLastInA, kDepthLastInB   whether that operand is K-major
//   operator()(gemm)               run by the block's first kFetchThreads threads. It may start
//                                  early, and must call WaitForPreviousKernel().
//   kRecomputes                    whether it has the next member
//   Recompute<T>(row, column)      the true value of a result that came out as NaN
//
// The `gemm` has Element, kRows, kColumns and kIsPersistent, which says whether a block is launched
// for many tiles. All those threads make its two calls together:
//
//   Accumulate(depth, fetch)   adds a product; fetch(a, b, first depth) starts one step's copies.
//                              It begins and ends with SyncFetchers().
//   Store(target, row)         sends the tile's row threadIdx.x to this row of the target, unless
//                              it is negative, and starts a new tile. It includes SyncFetchers().
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "rank_attention/plan.h"

namespace paddle_ext::rank_attention {

inline constexpr int kFetchThreads = 128;

DEVICE void SyncFetchers() { SyncNamed(1, kFetchThreads); }

template <typename T>
inline constexpr int kStepDepth = 64 / sizeof(T);

// One step of an operand: kSide rows of A, or columns of B, by kStepDepth.
template <typename T, int kSide, bool kDepthLast>
struct alignas(16) Stage {
  static constexpr bool kIsDepthLast = kDepthLast;
  static constexpr int kRows = kDepthLast ? kSide : kStepDepth<T>;
  static constexpr int kWidth = kDepthLast ? kStepDepth<T> : kSide;

  // The padding spreads the engines' reads over the banks.
  static __host__ __device__ constexpr int Offset(int row) {
    return row * kWidth + row / 4 * kVectorSize<T>;
  }
  T values[Offset(kRows)];

  DEVICE const T& At(int side, int depth) const {
    return kDepthLast ? values[Offset(side) + depth] : values[Offset(depth) + side];
  }

  // out[i][k] = At(side + i, depth + k), in four 16-byte loads for fp32.
  DEVICE void LoadSquare(int side, int depth, T (*out)[4]) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const auto run =
          Vector<T, 4>::Load(kDepthLast ? &At(side + row, depth) : &At(side, depth + row));
#pragma unroll
      for (int i = 0; i < 4; ++i) (kDepthLast ? out[row][i] : out[i][row]) = run[i];
    }
  }

  // Row r comes from row_of(r)[first...]. A null row, and columns past `width`, are zero. Rows lie
  // a multiple of `width` from a 16-byte boundary, which decides how large a copy may be.
  template <typename RowOf>
  DEVICE void Fetch(int width, int first, RowOf row_of) {
    if (width % kVectorSize<T> == 0) return FetchBy<kVectorSize<T>>(width, first, row_of);
    if (kVectorSize<T> > 2 && width % 2 == 0) return FetchBy<2>(width, first, row_of);
    FetchBy<1>(width, first, row_of);
  }

 private:
  // Few lanes share a row, so that a thread finds a row once for several copies. The rows of a warp
  // are four apart where that puts them in different banks.
  template <int N, typename RowOf>
  DEVICE void FetchBy(int width, int first, RowOf row_of) {
    constexpr int kLanes = kDepthLast ? 4 : kFetchThreads / kRows, kDown = kFetchThreads / kLanes;
    const int column = threadIdx.x % kLanes * N, turn = threadIdx.x / kLanes;
    const int first_row = kDepthLast ? turn : turn % 4 * (kRows / 4) + turn / 4;
    const T* rows[kRows / kDown];  // All are found before the first copy, which would delay them.
#pragma unroll
    for (int pass = 0; pass < kRows / kDown; ++pass) rows[pass] = row_of(first_row + pass * kDown);
#pragma unroll
    for (int pass = 0; pass < kRows / kDown; ++pass) {
      const T* from = rows[pass];
      T* to = &values[Offset(first_row) + Offset(pass * kDown) + column];
      const int left = from ? width - first - column : 0;
#pragma unroll
      for (int i = 0; i < kWidth; i += kLanes * N) {
        CopyAsyncIf<N * sizeof(T)>(i < left, to + i, from + first + column + i);
      }
    }
  }
};

// A row-major matrix, and the column of it at which a tile starts.
template <typename T>
struct Target {
  T* matrix;
  int width, first_column;

  DEVICE T* RowAt(int row) const { return matrix + int64_t{row} * width + first_column; }
  DEVICE int columns_left() const { return width - first_column; }
};

// The fetchers of the whole grid start to bring an array into L2, if it is small.
DEVICE void PrefetchArray(const void* array, int64_t bytes) {
  constexpr int kEach = 2 << 10, kMostBytes = 5 << 20;
  if (bytes > kMostBytes) return;
  const int64_t at = (int64_t{threadIdx.x} * gridDim.x + blockIdx.x) * kEach,
                left = (bytes - at) & -kVectorBytes;
  if (left > 0) PrefetchBytes(static_cast<const char*>(array) + at, Min(kEach, left));
}

// A warp replaces the NaNs that a tile has stored in one row of the target.
template <int kColumns, typename Job, typename T>
DEVICE void RecomputeNans(const Job& job, const Target<T>& target, int row) {
  if (row < 0) return;
  for (int i = threadIdx.x % kWarp; i < min(kColumns, target.columns_left()); i += kWarp) {
    T& element = target.RowAt(row)[i];
    if (isnan(element)) element = job.template Recompute<T>(row, target.first_column + i);
  }
}

}  // namespace paddle_ext::rank_attention
