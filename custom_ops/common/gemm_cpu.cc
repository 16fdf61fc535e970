// Threads split the longer side of the result and each calls BLAS. 16-bit operands are widened to
// fp32 one block at a time.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "common/gemm.h"
#include "common/numbers.h"
#include "common/parallel.h"

// Paddle ships the library without its header.
extern "C" {
void cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float,
                 float*, int);
void cblas_dgemm(int, int, int, int, int, int, double, const double*, int, const double*, int,
                 double, double*, int);
// Returns the thread's previous setting. Paddle's OpenBLAS, which lacks this, has no threads.
[[gnu::weak]] int MKL_Set_Num_Threads_Local(int);
}

namespace paddle_ext {
namespace {

// Runs on the calling thread alone. Outside a parallel region, MKL would otherwise start as many
// threads as Paddle has allowed it, whatever ThreadCount() is.
template <typename A>
void Blas(int m, int n, int k, const Operand& a, const Operand& b, A alpha, A beta, A* out,
          int stride) {
  constexpr int kRowMajor = 101, kAsStored = 111;
  const int previous = MKL_Set_Num_Threads_Local ? MKL_Set_Num_Threads_Local(1) : 0;
  const auto call = [&](auto routine) {
    routine(kRowMajor, kAsStored + a.transposed, kAsStored + b.transposed, m, n, k, alpha,
            static_cast<const A*>(a.data), a.stride, static_cast<const A*>(b.data), b.stride, beta,
            out, stride);
  };
  if constexpr (std::is_same_v<A, float>) {
    call(cblas_sgemm);
  } else {
    call(cblas_dgemm);
  }
  if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(previous);
}

template <typename T>
void FillWithBias(const Gemm& gemm, Acc<T>* out, int64_t stride) {
  const T* bias = static_cast<const T*>(gemm.bias);
  for (int64_t row = 0; row < gemm.m; ++row, out += stride) {
    if (bias && !gemm.scalar_bias) {
      std::transform(bias, bias + gemm.n, out, [](T value) { return Widen(value); });
    } else {
      std::fill_n(out, gemm.n, bias ? Widen(*bias) : 0);
    }
  }
}

template <typename T>
Operand Widened(const Operand& matrix, int64_t rows, int64_t columns, std::vector<float>& buffer) {
  if (matrix.transposed) std::swap(rows, columns);
  buffer.resize(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    const T* from = static_cast<const T*>(matrix.data) + row * matrix.stride;
    std::transform(from, from + columns, &buffer[row * columns], [](T v) { return Widen(v); });
  }
  return {buffer.data(), columns, matrix.transposed};
}

template <typename T, typename Out>
void MultiplyNarrow(const Gemm& whole) {
  constexpr int64_t kSide = 512, kDepth = 256;
  std::vector<float> a, b, sums;
  for (int64_t row = 0; row < whole.m; row += kSide) {
    for (int64_t column = 0; column < whole.n; column += kSide) {
      const Gemm gemm = whole.Block(row, kSide, column, kSide);
      sums.resize(gemm.m * gemm.n);
      FillWithBias<T>(gemm, sums.data(), gemm.n);
      for (int64_t k = 0; k < gemm.k; k += kDepth) {
        const int64_t depth = Min(kDepth, gemm.k - k);
        Blas<float>(gemm.m, gemm.n, depth,
                    Widened<T>(gemm.a.From(gemm.dtype, 0, k), gemm.m, depth, a),
                    Widened<T>(gemm.b.From(gemm.dtype, k, 0), depth, gemm.n, b), gemm.scale, 1,
                    sums.data(), gemm.n);
      }
      for (int64_t i = 0; i < gemm.m; ++i) {
        Out* out = static_cast<Out*>(gemm.out) + i * gemm.out_stride;
        for (int64_t j = 0; j < gemm.n; ++j) {
          out[j] = Narrow<Out>(sums[i * gemm.n + j] + (gemm.accumulate ? Widen(out[j]) : 0));
        }
      }
    }
  }
}

template <typename T>
void Multiply(const Gemm& gemm) {
  if constexpr (sizeof(T) == 2) {
    gemm.out_dtype == gemm.dtype ? MultiplyNarrow<T, T>(gemm) : MultiplyNarrow<T, float>(gemm);
  } else {
    T* out = static_cast<T*>(gemm.out);
    if (gemm.bias || (gemm.k == 0 && !gemm.accumulate)) FillWithBias<T>(gemm, out, gemm.out_stride);
    if (gemm.k == 0) return;
    Blas<T>(gemm.m, gemm.n, gemm.k, gemm.a, gemm.b, gemm.scale, gemm.bias || gemm.accumulate, out,
            gemm.out_stride);
  }
}

}  // namespace

void RunOnCpu(const Gemm& gemm) {
  if (gemm.m == 0 || gemm.n == 0) return;
  if (std::max({gemm.m, gemm.n, gemm.k}) > INT32_MAX) {
    throw std::invalid_argument("a matrix has a side of 2^31 or more; the CPU's BLAS needs less");
  }
  constexpr int64_t kStrip = 16;
  const bool by_rows = gemm.m > gemm.n;
  const int64_t strips = CeilDiv(Max(gemm.m, gemm.n), kStrip);
  ParallelFor(strips, Min(gemm.m, gemm.n) * gemm.k * 4, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kStrip, size = (end - begin) * kStrip;
    const Gemm part =
        by_rows ? gemm.Block(first, size, 0, gemm.n) : gemm.Block(0, gemm.m, first, size);
    DispatchFloat(gemm.dtype, [&](auto type) { Multiply<decltype(type)>(part); });
  });
}

}  // namespace paddle_ext
