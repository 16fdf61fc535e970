// The steps of Paddle's GPU ops, around the kernels in its headers. Each function takes a stream, a
// workspace, and then pointers and 64-bit sizes. It returns null, or else a message.
#include <cublas_v2.h>

#include "framework.h"
// The converter must come before the functor that uses it.
#include "paddle/phi/kernels/fusion/cutlass/cutlass_extensions/interleaved_numeric_conversion.h"
// The kernels.
#include "paddle/phi/kernels/funcs/layer_norm_impl.cu.h"
#include "paddle/phi/kernels/funcs/rank_attention.cu.h"
#include "paddle/phi/kernels/funcs/weight_dequant_functor.h"

namespace {

using phi::DenseTensor;
using phi::GPUContext;

constexpr float kOne = 1, kZero = 0;

void Check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
}

template <typename T>
T* Temporary(const GPUContext& context, int64_t rows, int64_t columns) {
  DenseTensor tensor{nullptr, {rows, columns}};
  return context.Alloc<T>(&tensor);
}

cublasHandle_t Blas(const GPUContext& context) {
  constexpr int64_t kWorkspaceBytes = 32 << 20;
  static cublasHandle_t handle = nullptr;
  if (!handle) Check(cublasCreate(&handle));
  Check(cublasSetStream(handle, context.stream()));
  Check(cublasSetWorkspace(handle, Temporary<char>(context, 1, kWorkspaceBytes), kWorkspaceBytes));
  return handle;
}

float* Zeroed(const GPUContext& context, float* data, int64_t count) {
  cudaMemsetAsync(data, 0, count * sizeof(float), context.stream());
  return data;
}

// out[i] = a[i] @ b[i] for each of `count` row-major matrices [m, k] and [k, n].
void MultiplyEach(const GPUContext& context, int64_t count, int64_t m, int64_t k, int64_t n,
                  const float* a, const float* b, float* out) {
  Check(cublasSgemmStridedBatched(Blas(context), CUBLAS_OP_N, CUBLAS_OP_N, n, m, k, &kOne, b, n,
                                  k * n, a, k, m * k, &kZero, out, n, m * n, count));
}

template <typename Body>
const char* Report(Body body) {
  static std::string message;
  try {
    body();
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <typename T>
void LayerNormGrad(const GPUContext& context, void* x, void* scale, float* mean, float* variance,
                   void* out_grad, void* x_grad, void* scale_grad, void* bias_grad, int64_t rows,
                   int64_t width) {
  const auto as = [](void* data) { return static_cast<T*>(data); };
  phi::funcs::LayerNormBackward<T, float, true>(as(x), as(out_grad), as(scale), mean, variance,
                                                as(x_grad), as(scale_grad), as(bias_grad), 1e-5f,
                                                rows, width, context);
}

}  // namespace

extern "C" {

// In bf16 or fp32, with an epsilon of 1e-5.
const char* layer_norm_grad(cudaStream_t stream, void* workspace, void* x, void* scale, float* mean,
                            float* variance, void* out_grad, void* x_grad, void* scale_grad,
                            void* bias_grad, int64_t rows, int64_t width, int64_t element_bytes) {
  return Report([&] {
    const auto run = element_bytes == 2 ? LayerNormGrad<nv_bfloat16> : LayerNormGrad<float>;
    run({stream, workspace}, x, scale, mean, variance, out_grad, x_grad, scale_grad, bias_grad,
        rows, width);
  });
}

// In bf16, with one scale a channel: the whole weight is dequantized to [n, k], for cuBLAS.
const char* weight_only_linear_grad(cudaStream_t stream, void* workspace, void* codes, void* scale,
                                    void* out_grad, void* x_grad, int64_t m, int64_t k, int64_t n,
                                    int64_t bits) {
  return Report([&] {
    const GPUContext context(stream, workspace);
    DenseTensor dense{Temporary<nv_bfloat16>(context, n, k)};
    phi::WeightDequantize<nv_bfloat16>(context, {codes, {n * bits / 8, k}}, {scale, {n, 1}},
                                       "weight_only_int" + std::to_string(bits), false, -1, &dense);
    Check(cublasGemmEx(Blas(context), CUBLAS_OP_N, CUBLAS_OP_N, k, m, n, &kOne, dense.ptr(),
                       CUDA_R_16BF, k, out_grad, CUDA_R_16BF, n, &kZero, x_grad, CUDA_R_16BF, k,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  });
}

// In fp32. Each row gets its own copy of the blocks of the parameter that it uses.
const char* rank_attention(cudaStream_t stream, void* workspace, float* x, int* table, float* param,
                           float* input_help, float* out, float* ins_rank, int64_t rows,
                           int64_t ranks, int64_t d, int64_t c) {
  return Report([&] {
    const GPUContext context(stream, workspace);
    const int64_t depth = ranks * d, columns = 2 * ranks + 1;
    float* blocks = Zeroed(context, Temporary<float>(context, rows, depth * c), rows * depth * c);
    phi::expand_rank_attention_input(stream, x, rows, d, Zeroed(context, input_help, rows * depth),
                                     rows, depth, table, rows, columns, ins_rank, ranks);
    phi::expand_rank_attention_param(stream, x, rows, d, table, rows, columns, param, ranks * depth,
                                     c, blocks, rows * depth, c, ranks);
    MultiplyEach(context, rows, 1, depth, c, input_help, blocks, out);
  });
}

// In fp32. Each row's outer product is stored, and they are then added by rank.
const char* rank_attention_grad(cudaStream_t stream, void* workspace, float* input_help,
                                float* ins_rank, float* out_grad, float* param_grad, int64_t rows,
                                int64_t ranks, int64_t d, int64_t c) {
  return Report([&] {
    const GPUContext context(stream, workspace);
    const int64_t depth = ranks * d;
    float* products = Zeroed(context, Temporary<float>(context, rows, depth * c), rows * depth * c);
    MultiplyEach(context, rows, depth, 1, c, input_help, out_grad, products);
    phi::merge_rank_attention_param_grad(stream, products, rows * depth, c, param_grad,
                                         ranks * depth, c, ins_rank, rows, ranks, d);
  });
}

}  // extern "C"
