// Dense GEMMs: cuBLASLt on the GPU, and the BLAS that Paddle ships on the CPU.
#pragma once

#include "common/gpu.h"

namespace paddle_ext {

// A row-major matrix, or the transpose of one. `stride` is between the rows as they are stored.
struct Operand {
  const void* data;
  int64_t stride;
  bool transposed = false;

  Operand From(Dtype dtype, int64_t row, int64_t column) const {
    const int64_t offset = transposed ? column * stride + row : row * stride + column;
    return {Advance(data, offset, dtype), stride, transposed};
  }
};

inline constexpr int64_t kGemmWorkspaceBytes = 16 << 20;

// out[m, n] = a[m, k] @ b[k, n] + bias, summed in fp32 (fp64 for fp64) and rounded once.
struct Gemm {
  Dtype dtype;
  int64_t m, n, k;
  Operand a, b;
  void* out;
  int64_t out_stride;
  const void* bias = nullptr;
  bool scalar_bias = false;  // One value for every column.
  bool allow_tf32 = false;
  Dtype out_dtype = dtype;  // Or float32 for 16-bit operands, without a bias.
  bool accumulate = false;  // Adds to what out holds, instead of a bias.
  double scale = 1;         // Multiplies the product.
  // GPU only: where to put the sums over k of b, or of a with `sums_a`. cuBLASLt has this epilogue
  // for some sizes only, and Launch reports the others as Status::unsupported.
  void* depth_sums = nullptr;
  bool sums_a = false;
  int64_t workspace_bytes = kGemmWorkspaceBytes;  // cuBLASLt gets more only without a bias.

  // The GEMM for one block of the result, of at most `rows` by `columns`.
  Gemm Block(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    Gemm block = *this;
    block.m = Min(rows, m - row), block.n = Min(columns, n - column);
    block.a = a.From(dtype, row, 0), block.b = b.From(dtype, 0, column);
    block.out = Advance(out, row * out_stride + column, out_dtype);
    if (bias && !scalar_bias) block.bias = Advance(bias, column, dtype);
    return block;
  }
};

// The matrix left[m, rank] @ right[n, rank]^T. The rank is a multiple of 16, and 0 for none.
struct LowRank {
  const void *left, *right;
  int64_t rank;

  // The GEMM that writes it to out[m, n].
  Gemm Into(Dtype dtype, int64_t m, int64_t n, void* out) const {
    return {dtype, m, n, rank, {left, rank}, {right, rank, true}, out, n};
  }
};

// out[m, n] = row_scales[m] * (a[m, k] @ b[n, k]^T) on e4m3 operands, for a GPU from sm_89 on. n
// and k are multiples of 16.
struct Fp8Gemm {
  Dtype out_dtype;  // float16 or bfloat16.
  int64_t m, n, k;
  const void *a, *b;
  const float *row_scales, *ones;  // cuBLASLt takes row scales only together with n column scales.
  void* out;
  int64_t out_stride;
  // To add to what out holds, give it room for `sums_rows` rows of n 16-bit sums.
  void* sums = nullptr;
  int64_t sums_rows = 0;

  // Whether cuBLASLt may have a kernel that scales the rows. Otherwise a second pass does that.
  static bool ScalesRows(const Gpu& gpu) { return gpu.arch == 90; }
};

// Tensor cores truncate as they add, so a sum's error grows in step with its length. With this many
// terms in one accumulator, it is still within the tolerance. Our own kernels split longer sums.
inline constexpr int kLongestSum = 1 << 14;

// A very long sum into few tiles leaves SMs idle, unless cuBLASLt has room to split it.
inline int64_t WorkspaceToSplit(int64_t m, int64_t n, int64_t k, const Gpu& gpu) {
  const bool leaves_idle = CeilDiv(m, 128) * CeilDiv(n, 256) * 8 < gpu.sm_count * 7;
  return k >= 1 << 16 && leaves_idle ? 48 << 20 : kGemmWorkspaceBytes;
}

inline const KernelName kCublasKernel{"cuBLASLt"};

inline Choice Choose(const Gemm& gemm, const Gpu&) {
  const int64_t row = gemm.bias && gemm.scalar_bias ? gemm.n * SizeOf(gemm.dtype) : 0;
  return {kCublasKernel, gemm.workspace_bytes + row};
}

void RunOnCpu(const Gemm& gemm);
Status Launch(const Gemm& gemm, const Queue& queue);
Status Launch(const Fp8Gemm& gemm, const Queue& queue);

}  // namespace paddle_ext
