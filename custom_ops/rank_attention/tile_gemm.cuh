// A GEMM mainloop for one thread block, on gathered rows: acc[kRows, kColumns] += A @ B.
//
// cp.async brings the operands into a ring of stages in shared memory, 64 bytes of K (the depth) in
// each step. They keep the layout that they have in global memory, K-major or MN-major. An engine
// (engines.cuh) multiplies one step, with FMAs or on tensor cores.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "rank_attention/plan.h"

namespace paddle_ext::rank_attention {

// A block has a warpgroup for each 64 rows of its tile. The last one fetches the operands.
inline constexpr int kTileThreads = 128;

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

  // out[i][k] = At(side + i, depth + k * gap), in four 16-byte loads for fp32. A K-major stage
  // needs a gap of 1.
  DEVICE void LoadSquare(int side, int depth, T (*out)[4], int gap = 1) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const auto run =
          Vector<T, 4>::Load(kDepthLast ? &At(side + row, depth) : &At(side, depth + row * gap));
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
    constexpr int kLanes = kDepthLast ? 4 : kTileThreads / kRows, kDown = kTileThreads / kLanes;
    const int column = threadIdx.x % kLanes * N, turn = threadIdx.x % kTileThreads / kLanes;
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

// A kernel's dynamic shared memory.
template <typename Engine, bool kDepthLastInA, bool kDepthLastInB>
struct Ring {
  static constexpr int kStages = Engine::kRows > 64 ? 5 : 3;
  typename Engine::Scratch scratch;
  Stage<typename Engine::Element, Engine::kRows, kDepthLastInA> a[kStages];
  Stage<typename Engine::Element, Engine::kColumns, kDepthLastInB> b[kStages];
};

// Adds a product of `depth` to the engine; fetch(a, b, first depth) starts the copies of one step.
// On return, whatever `fetch` reads may change.
template <typename Ring, typename Engine, typename Fetch>
DEVICE void Accumulate(Engine& engine, int depth, Fetch fetch) {
  using T = typename Engine::Element;
  constexpr int kStages = Ring::kStages;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& [scratch, a, b] = *reinterpret_cast<Ring*>(memory);

  // The first iterations only fill the pipeline.
  int fill = 0;
#pragma unroll 1
  for (int ahead = 0; ahead < depth + (kStages - 1) * kStepDepth<T>; ahead += kStepDepth<T>) {
    WaitForCopies<kStages - 2>();
    __syncthreads();
    if (ahead < depth && int(threadIdx.x) >= 2 * Engine::kRows - kTileThreads)
      fetch(a[fill], b[fill], ahead);
    CommitCopies();
    fill = fill + 1 == kStages ? 0 : fill + 1;
    if (ahead >= (kStages - 1) * kStepDepth<T>) engine.Step(a[fill], b[fill], scratch);
  }
  __syncthreads();
  engine.Finish(scratch);
}

// Writes tile row r to matrix[row_of(r), first...], unless that row is negative.
template <typename Engine, typename T, typename RowOf>
DEVICE void StoreTile(const Engine& engine, T* matrix, int stride, int first, RowOf row_of) {
  constexpr int N = kVectorSize<T>;
  // Or the compiler works out every address before the caller's loop, and spills them.
  asm volatile("" : "+r"(stride), "+r"(first));
  engine.ForEachRun([&](int row, int column, const T* values) {
    const int64_t target = row_of(row);
    if (target < 0 || first + column >= stride) return;
    T* to = matrix + target * stride + first + column;
    if (stride % N == 0) return Vector<T, N>::From([&](int i) { return values[i]; }).Store(to);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (first + column + i < stride) to[i] = values[i];
    }
  });
}

}  // namespace paddle_ext::rank_attention
