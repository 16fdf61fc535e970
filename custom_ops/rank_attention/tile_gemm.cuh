// A GEMM mainloop for one thread block, on gathered rows: acc[64, kColumns] += A @ B, by 128
// threads.
//
// cp.async brings the operands into a ring of stages in shared memory, 64 bytes of K (the depth) in
// each step. They keep the layout that they have in global memory, K-major or MN-major. An engine
// multiplies one step, with FMAs or with TF32 tensor cores.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "rank_attention/plan.h"

namespace paddle_ext::rank_attention {

inline constexpr int kTileThreads = 128;

template <typename T>
inline constexpr int kStepDepth = 64 / sizeof(T);

// One step of an operand: kSide rows of A, or columns of B, by kStepDepth.
template <typename T, int kSide, bool kDepthLast>
struct alignas(16) Stage {
  static constexpr int kRows = kDepthLast ? kSide : kStepDepth<T>;
  static constexpr int kWidth = kDepthLast ? kStepDepth<T> : kSide;

  // The padding spreads the engines' reads over the banks.
  static __host__ __device__ constexpr int Offset(int row) {
    return kDepthLast ? row * kWidth + row / 4 * kVectorSize<T> : row * (kWidth + 8);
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

  // Row r comes from matrix[row_of(r), first...]. A negative row, and columns past `stride`, are
  // zero.
  template <typename RowOf>
  DEVICE void Fetch(const T* matrix, int stride, int first, RowOf row_of) {
    if (stride % kVectorSize<T> == 0) return FetchBy<kVectorSize<T>>(matrix, stride, first, row_of);
    FetchBy<1>(matrix, stride, first, row_of);
  }

 private:
  template <int N, typename RowOf>
  DEVICE void FetchBy(const T* matrix, int stride, int first, RowOf row_of) {
    constexpr int kAcross = kWidth / N, kDown = kTileThreads / kAcross;
    const int column = threadIdx.x % kAcross * N;
#pragma unroll(N == 1 ? 4 : kRows / kDown)
    for (int i = 0; i < kRows / kDown; ++i) {
      const int row = threadIdx.x / kAcross + i * kDown, source = row_of(row);
      const bool valid = source >= 0 && first + column < stride;
      CopyAsync<N * sizeof(T)>(&values[Offset(row) + column],
                               valid ? matrix + int64_t{source} * stride + first + column : matrix,
                               valid ? N * sizeof(T) : 0);
    }
  }
};

// A thread owns 4 x 4 squares, 32 rows and 64 columns apart. A warp covers 4 by 8 of them.
template <typename T, int kTileColumns>
class FmaEngine {
 public:
  using Element = T;
  static constexpr int kColumns = kTileColumns, kRun = kVectorSize<T>;

  template <typename A, typename B>
  DEVICE void Step(const A& a, const B& b) {
#pragma unroll
    for (int depth = 0; depth < kStepDepth<T>; depth += 4) {
      T left[kM][4], right[kN][4];
#pragma unroll
      for (int i = 0; i < kM; i += 4) a.LoadSquare(Row(i), depth, left + i);
#pragma unroll
      for (int j = 0; j < kN; j += 4) b.LoadSquare(Column(j), depth, right + j);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int i = 0; i < kM; ++i) {
#pragma unroll
          for (int j = 0; j < kN; ++j) acc_[i][j] += left[i][k] * right[j][k];
        }
      }
    }
  }

  // Calls body(row, column, values) for each run of kRun results that this thread owns.
  template <typename Body>
  DEVICE void ForEachRun(Body body) const {
#pragma unroll
    for (int i = 0; i < kM; ++i) {
#pragma unroll
      for (int j = 0; j < kN; j += kRun) body(Row(i), Column(j), &acc_[i][j]);
    }
  }

 private:
  static constexpr int kM = kRankTileRows / 8, kN = kColumns / 16;

  static DEVICE int Row(int i) {
    return i / 4 * 32 + threadIdx.x / 64 * 16 + threadIdx.x % 32 / 8 * 4 + i % 4;
  }
  static DEVICE int Column(int j) {
    return j / 4 * 64 + threadIdx.x / 32 % 2 * 32 + threadIdx.x % 8 * 4 + j % 4;
  }

  T acc_[kM][kN] = {};
};

// Each warp owns a quarter of the tile, as fragments of mma.m16n8k8.
template <int kTileColumns>
class Tf32Engine {
 public:
  using Element = float;
  static constexpr int kColumns = kTileColumns, kRun = 2;

  template <typename A, typename B>
  DEVICE void Step(const A& a, const B& b) {
#pragma unroll
    for (int step = 0; step < kStepDepth<float>; step += 8) {
      const int depth = step + threadIdx.x % 4;
      uint32_t left[kM][4];
#pragma unroll
      for (int i = 0; i < kM * 4; ++i) {
        left[i / 4][i % 4] = Round(a.At(Row(i / 4) + i % 2 * 8, depth + i % 4 / 2 * 4));
      }
#pragma unroll
      for (int j = 0; j < kN; ++j) {
        const int column = Column(j) + threadIdx.x % kWarp / 4;
        const uint32_t low = Round(b.At(column, depth)), high = Round(b.At(column, depth + 4));
#pragma unroll
        for (int i = 0; i < kM; ++i) {
          float* c = acc_[i][j];
          asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
              "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
              : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
              : "r"(left[i][0]), "r"(left[i][1]), "r"(left[i][2]), "r"(left[i][3]), "r"(low),
                "r"(high));
        }
      }
    }
  }

  template <typename Body>
  DEVICE void ForEachRun(Body body) const {
#pragma unroll
    for (int i = 0; i < kM * 2; ++i) {
#pragma unroll
      for (int j = 0; j < kN; ++j) {
        body(Row(i / 2) + i % 2 * 8, Column(j) + threadIdx.x % 4 * 2, &acc_[i / 2][j][i % 2 * 2]);
      }
    }
  }

 private:
  static constexpr int kM = kRankTileRows / 32, kN = kColumns / 16;

  static DEVICE int Row(int i) { return threadIdx.x / 64 * 32 + i * 16 + threadIdx.x % kWarp / 4; }
  static DEVICE int Column(int j) { return threadIdx.x / 32 % 2 * (kColumns / 2) + j * 8; }

  static DEVICE uint32_t Round(float value) {
    uint32_t rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
    return rounded;
  }

  float acc_[kM][kN][4] = {};
};

// Adds a product of `depth` to the engine; fetch(a, b, first depth) starts the copies of one step.
// Ends with a barrier, after which whatever `fetch` reads may change.
template <bool kDepthLastInA, bool kDepthLastInB, typename Engine, typename Fetch>
DEVICE void Accumulate(Engine& engine, int depth, Fetch fetch) {
  using T = typename Engine::Element;
  constexpr int kStages = 3;
  __shared__ Stage<T, kRankTileRows, kDepthLastInA> a[kStages];
  __shared__ Stage<T, Engine::kColumns, kDepthLastInB> b[kStages];

  // The first iterations only fill the pipeline.
  int fill = 0;
#pragma unroll 1
  for (int ahead = 0; ahead < depth + (kStages - 1) * kStepDepth<T>; ahead += kStepDepth<T>) {
    WaitForCopies<kStages - 2>();
    __syncthreads();
    if (ahead < depth) fetch(a[fill], b[fill], ahead);
    CommitCopies();
    fill = fill + 1 == kStages ? 0 : fill + 1;
    if (ahead >= (kStages - 1) * kStepDepth<T>) engine.Step(a[fill], b[fill]);
  }
  __syncthreads();
}

// Writes tile row r to matrix[row_of(r), first...], unless that row is negative.
template <typename Engine, typename T, typename RowOf>
DEVICE void StoreTile(const Engine& engine, T* matrix, int stride, int first, RowOf row_of) {
  constexpr int N = Engine::kRun;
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

template <typename Body>
Status DispatchEngine(const RankProblem& problem, int columns, Body body) {
  if (problem.dtype == Dtype::kFloat64) return body(FmaEngine<double, 64>{});
  if (problem.allow_tf32) return columns == 64 ? body(Tf32Engine<64>{}) : body(Tf32Engine<128>{});
  return columns == 64 ? body(FmaEngine<float, 64>{}) : body(FmaEngine<float, 128>{});
}

}  // namespace paddle_ext::rank_attention
