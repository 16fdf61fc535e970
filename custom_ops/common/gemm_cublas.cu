// cuBLAS is column-major, so it is asked for out^T = b^T @ a^T, which has the same bytes.
#include <cublasLt.h>

#include <map>
#include <mutex>

#include "common/gemm.h"
#include "common/launch.cuh"
#include "common/testing.h"
#include "common/vector.cuh"

namespace paddle_ext {
namespace {

Status ToStatus(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return {};
  return {cublasLtGetStatusString(status), status == CUBLAS_STATUS_NOT_SUPPORTED};
}

// Each device has one handle. The handle holds no stream and no workspace, so threads can share it.
Status GetHandle(cublasLtHandle_t* handle) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device;
  RETURN_IF_ERROR(paddle_ext::ToStatus(cudaGetDevice(&device)));
  const std::lock_guard lock(mutex);
  if (!handles[device]) RETURN_IF_ERROR(ToStatus(cublasLtCreate(&handles[device])));
  *handle = handles[device];
  return {};
}

cudaDataType ToCuda(Dtype dtype) {
  constexpr cudaDataType kTypes[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return kTypes[static_cast<int>(dtype)];
}

cublasComputeType_t ComputeType(const Gemm& gemm) {
  if (gemm.dtype == Dtype::kFloat64) return CUBLAS_COMPUTE_64F;
  const bool tf32 = gemm.dtype == Dtype::kFloat32 && gemm.allow_tf32;
  return tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

Status Describe(cublasLtMatrixLayout_t layout, cudaDataType type, const Operand& matrix,
                int64_t rows, int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  return ToStatus(cublasLtMatrixLayoutInit(layout, type, columns, rows, matrix.stride));
}

template <typename Value>
Status Set(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t name, Value value) {
  return ToStatus(cublasLtMatmulDescSetAttribute(product, name, &value, sizeof(value)));
}

template <typename Value>
Status Set(cublasLtMatmulPreference_t wish, cublasLtMatmulPreferenceAttributes_t name,
           Value value) {
  return ToStatus(cublasLtMatmulPreferenceSetAttribute(wish, name, &value, sizeof(value)));
}

uint32_t AlignmentOf(const void* pointer) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | 256;
  return address & -address;
}

Status DescribeLimits(cublasLtMatmulPreference_t wish, const Gemm& gemm, int64_t workspace_bytes) {
  RETURN_IF_ERROR(ToStatus(cublasLtMatmulPreferenceInit(wish)));
  RETURN_IF_ERROR(Set(wish, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
  // cuBLASLt's other split-K schemes add their parts in the output's precision.
  RETURN_IF_ERROR(Set(wish, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  RETURN_IF_ERROR(Set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(gemm.b.data)));
  RETURN_IF_ERROR(Set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(gemm.a.data)));
  RETURN_IF_ERROR(Set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(gemm.out)));
  return Set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(gemm.out));
}

// Operands in e4m3, in place of the GEMM's dtype. The scales are both there or both null.
struct Fp8Operands {
  const float *row_scales, *column_scales;
};

// The library that is loaded may be older than the headers that we were compiled with.
Status SetScales([[maybe_unused]] cublasLtMatmulDesc_t product, const Fp8Operands& fp8) {
  if (!fp8.row_scales) return {};
#if CUBLAS_VERSION >= 120900
  if (cublasLtGetVersion() >= 120900) {
    for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}) {
      RETURN_IF_ERROR(Set(product, mode, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F}));
    }
    RETURN_IF_ERROR(Set(product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, fp8.column_scales));
    return Set(product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, fp8.row_scales);
  }
#endif
  return {"cuBLASLt scales rows from version 12.9 on", true};
}

// cuBLASLt 13.1 rounds k / splits down, and then up to whole tiles. Where the second step adds
// nothing, its split-K kernels for Hopper leave out the last k % splits terms.
bool MayDropTerms(const cublasLtMatmulAlgo_t& algo, int64_t k) {
  int32_t splits = 1;
  size_t written;
  cublasLtMatmulAlgoConfigGetAttribute(&algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                       sizeof(splits), &written);
  return splits > 1 && k % splits != 0 && k / splits % 32 == 0;
}

// With `onto_out`, the product is added to what out holds, and the bias is left alone.
Status Multiply(const Gemm& gemm, bool onto_out, const Queue& queue,
                int64_t workspace_bytes = kGemmWorkspaceBytes, const Fp8Operands* fp8 = nullptr) {
  cublasLtHandle_t handle;
  RETURN_IF_ERROR(GetHandle(&handle));

  cublasLtMatmulDescOpaque_t product;
  const auto operation = [](const Operand& m) { return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  RETURN_IF_ERROR(ToStatus(
      cublasLtMatmulDescInit(&product, ComputeType(gemm), ToCuda(AccumulatorOf(gemm.dtype)))));
  RETURN_IF_ERROR(Set(&product, CUBLASLT_MATMUL_DESC_TRANSA, operation(gemm.b)));
  RETURN_IF_ERROR(Set(&product, CUBLASLT_MATMUL_DESC_TRANSB, operation(gemm.a)));
  if (gemm.bias && !onto_out) {
    RETURN_IF_ERROR(Set(&product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    RETURN_IF_ERROR(Set(&product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias));
  }

  if (gemm.depth_sums) {
    RETURN_IF_ERROR(Set(&product, CUBLASLT_MATMUL_DESC_EPILOGUE,
                        gemm.sums_a ? CUBLASLT_EPILOGUE_BGRADB : CUBLASLT_EPILOGUE_BGRADA));
    RETURN_IF_ERROR(Set(&product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.depth_sums));
  }

  if (fp8) RETURN_IF_ERROR(SetScales(&product, *fp8));

  cublasLtMatrixLayoutOpaque_t a, b, out;
  const cudaDataType operands = fp8 ? CUDA_R_8F_E4M3 : ToCuda(gemm.dtype);
  RETURN_IF_ERROR(Describe(&a, operands, gemm.a, gemm.m, gemm.k));
  RETURN_IF_ERROR(Describe(&b, operands, gemm.b, gemm.k, gemm.n));
  RETURN_IF_ERROR(
      Describe(&out, ToCuda(gemm.out_dtype), {gemm.out, gemm.out_stride}, gemm.m, gemm.n));

  cublasLtMatmulPreferenceOpaque_t limits;
  RETURN_IF_ERROR(DescribeLimits(&limits, gemm, workspace_bytes));
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  const auto search = [&] {
    return ToStatus(cublasLtMatmulAlgoGetHeuristic(handle, &product, &b, &a, &out, &out, &limits, 1,
                                                   &best, &found));
  };
  RETURN_IF_ERROR(search());
  if (found > 0 && MayDropTerms(best.algo, gemm.k)) {
    RETURN_IF_ERROR(Set(&limits, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                        uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE}));
    RETURN_IF_ERROR(search());
  }
  if (found == 0) return {"cuBLASLt has no kernel for matrices of these sizes", true};

  if (testing::poison_gemms && !onto_out) {
    const int64_t size = SizeOf(gemm.out_dtype);
    RETURN_IF_ERROR(paddle_ext::ToStatus(cudaMemset2DAsync(gemm.out, gemm.out_stride * size, 0xFF,
                                                           gemm.n * size, gemm.m, queue.stream)));
  }
  return DispatchWide(AccumulatorOf(gemm.dtype), [&](auto type) {
    const decltype(type) alpha = gemm.scale, beta = onto_out;
    return ToStatus(cublasLtMatmul(handle, &product, &alpha, gemm.b.data, &b, gemm.a.data, &a,
                                   &beta, gemm.out, &out, gemm.out, &out, &best.algo,
                                   queue.workspace, workspace_bytes, queue.stream));
  });
}

template <typename T>
struct FillWithBias {
  Gemm gemm;

  DEVICE void operator()(int64_t index) const {
    const int64_t row = index / gemm.n, column = index % gemm.n;
    const T* bias = static_cast<const T*>(gemm.bias);
    static_cast<T*>(gemm.out)[row * gemm.out_stride + column] =
        bias ? bias[gemm.scalar_bias ? 0 : column] : T{};
  }
};

template <typename T>
struct AddBias {
  Gemm gemm;
  const float* sums;

  DEVICE void operator()(unsigned index) const {
    const unsigned width = gemm.n, row = index / width, column = index % width;
    const T bias = static_cast<const T*>(gemm.bias)[gemm.scalar_bias ? 0 : column];
    static_cast<T*>(gemm.out)[row * gemm.out_stride + column] =
        Narrow<T>(sums[index] + Widen(bias));
  }
};

// For these GEMMs, cuBLASLt's kernels round a 16-bit product before they add the bias.
bool RoundsTwice(const Gemm& gemm) {
  const int64_t sizes = gemm.n | gemm.k | gemm.a.stride | gemm.b.stride | gemm.out_stride;
  return SizeOf(gemm.dtype) == 2 && (sizes % 8 != 0 || gemm.m == 1);
}

// Blocks of the product go to the workspace in fp32, where they stay in L2.
Status MultiplyThenAddBias(const Gemm& gemm, const Queue& queue) {
  constexpr int64_t kOwnBytes = 4 << 20, kSums = (kGemmWorkspaceBytes - kOwnBytes) / sizeof(float);
  float* sums = reinterpret_cast<float*>(static_cast<char*>(queue.workspace) + kOwnBytes);
  const int64_t columns = Min(RoundUp(gemm.n, 8), kSums / Min(gemm.m, 1536) / 8 * 8);
  const int64_t rows = kSums / columns;
  for (int64_t row = 0; row < gemm.m; row += rows) {
    for (int64_t column = 0; column < gemm.n; column += columns) {
      const Gemm block = gemm.Block(row, rows, column, columns);
      Gemm wide = block;
      wide.bias = nullptr, wide.out = sums, wide.out_stride = block.n,
      wide.out_dtype = Dtype::kFloat32;
      RETURN_IF_ERROR(Multiply(wide, false, queue, kOwnBytes));
      RETURN_IF_ERROR(DispatchHalf(gemm.dtype, [&](auto type) {
        return LaunchForEach(block.m * block.n, queue, AddBias<decltype(type)>{block, sums});
      }));
    }
  }
  return {};
}

// Scales eight sums of the rows from `first` on. They are in bf16 for its range, and lie in their
// results' place unless those are added to.
template <typename T>
struct ScaleRows {
  Fp8Gemm gemm;
  int64_t first;

  DEVICE void operator()(int64_t index) const {
    const int64_t row = first + 8 * index / gemm.n;
    T* out = static_cast<T*>(gemm.out) + row * gemm.out_stride + 8 * index % gemm.n;
    const auto held = gemm.sums ? Vector<T, 8>::Load(out) : Vector<T, 8>{};
    const auto sums =
        Vector<BFloat16, 8>::Load(gemm.sums ? static_cast<T*>(gemm.sums) + 8 * index : out);
    Vector<T, 8>::From([&](int i) { return sums[i] * gemm.row_scales[row] + held[i]; }).Store(out);
  }
};

}  // namespace

Status Launch(const Fp8Gemm& fp8, const Queue& queue) {
  Gemm gemm{fp8.out_dtype,        fp8.m,   fp8.n,         fp8.k, {fp8.a, fp8.k},
            {fp8.b, fp8.k, true}, fp8.out, fp8.out_stride};
  if (Fp8Gemm::ScalesRows(queue.gpu)) {
    const Fp8Operands scaled{fp8.row_scales, fp8.ones};
    const Status status = Multiply(gemm, fp8.sums, queue, kGemmWorkspaceBytes, &scaled);
    if (!status.unsupported) return status;
  }
  const Fp8Operands unscaled{};
  gemm.out_dtype = Dtype::kBFloat16;
  if (fp8.sums) gemm.out = fp8.sums, gemm.out_stride = fp8.n;
  for (int64_t first = 0; first < fp8.m; first += gemm.m) {
    gemm.m = Min(fp8.sums ? fp8.sums_rows : fp8.m, fp8.m - first);
    gemm.a.data = static_cast<const uint8_t*>(fp8.a) + first * fp8.k;
    RETURN_IF_ERROR(Multiply(gemm, false, queue, kGemmWorkspaceBytes, &unscaled));
    RETURN_IF_ERROR(DispatchHalf(fp8.out_dtype, [&](auto type) {
      return LaunchForEach(gemm.m * fp8.n / 8, queue, ScaleRows<decltype(type)>{fp8, first});
    }));
  }
  return {};
}

Status Launch(const Gemm& given, const Queue& queue) {
  if (given.m == 0 || given.n == 0) return {};
  const auto fill = [&](const Gemm& gemm) {
    return DispatchFloat(gemm.out_dtype, [&](auto type) {
      return LaunchForEach(gemm.m * gemm.n, queue, FillWithBias<decltype(type)>{gemm});
    });
  };
  if (given.k == 0) return given.accumulate ? Status{} : fill(given);
  if (!given.bias) return Multiply(given, given.accumulate, queue, given.workspace_bytes);
  if (given.dtype == Dtype::kFloat64) {  // cuBLASLt has no bias epilogue in fp64.
    RETURN_IF_ERROR(fill(given));
    return Multiply(given, true, queue);
  }
  if (RoundsTwice(given)) return MultiplyThenAddBias(given, queue);
  // Adding onto a 16-bit out would round twice, so a scalar becomes a row for the epilogue.
  Gemm gemm = given, row = given;
  if (given.scalar_bias) {
    row.m = 1;
    gemm.bias = row.out = static_cast<char*>(queue.workspace) + kGemmWorkspaceBytes;
    RETURN_IF_ERROR(fill(row));
  }
  return Multiply(gemm, false, queue);
}

}  // namespace paddle_ext
