// out[m, n] = input[m, k] @ W + bias, where W is weight[k, n] or the transpose of weight[n, k].
//
//   input_grad = out_grad @ W^T      W_grad = input^T @ out_grad      bias_grad = sum of out_grad
#pragma once

#include "common/column_sum.h"
#include "common/gemm.h"

namespace paddle_ext::linear {

struct LinearProblem {
  Dtype dtype;
  int64_t m, k, n;
  bool transpose_weight, scalar_bias, allow_tf32;
  const void *input, *weight;

  HOST_DEVICE int64_t weight_rows() const { return transpose_weight ? n : k; }
  HOST_DEVICE int64_t weight_stride() const { return transpose_weight ? k : n; }

  Gemm Product(int64_t rows, int64_t columns, int64_t depth, Operand a, Operand b,
               void* out) const {
    return {dtype, rows, columns, depth, a, b, out, columns, nullptr, scalar_bias, allow_tf32};
  }
};

struct Linear : LinearProblem {
  const void* bias;
  void* out;

  Gemm Out() const {
    Gemm gemm = Product(m, n, k, {input, k}, {weight, weight_stride(), transpose_weight}, out);
    gemm.bias = bias;
    return gemm;
  }
};

struct LinearV2Grad : LinearProblem {
  const void* out_grad;
  void *input_grad, *weight_grad, *bias_grad;  // Null where not wanted.

  Gemm InputGrad() const {
    return Product(m, k, n, {out_grad, n}, {weight, weight_stride(), !transpose_weight},
                   input_grad);
  }

  Gemm WeightGrad() const {
    return transpose_weight ? Product(n, k, m, {out_grad, n, true}, {input, k}, weight_grad)
                            : Product(k, n, m, {input, k, true}, {out_grad, n}, weight_grad);
  }

  ColumnSum BiasGrad() const {
    return {dtype, scalar_bias ? m * n : m, scalar_bias ? 1 : n, out_grad, bias_grad};
  }
};

inline Choice Choose(const Linear& linear, const Gpu& gpu) { return Choose(linear.Out(), gpu); }

// weight_grad[k, n] and bias_grad[n], set or added to, in the input's dtype or in float32.
struct LinearParamGrad {
  Gemm weight;
  ColumnSum bias;  // Its out is null without a bias.
};

Choice Choose(const LinearV2Grad& linear, const Gpu& gpu);
Choice Choose(const LinearParamGrad& grad, const Gpu& gpu);

void RunOnCpu(const Linear& linear);
void RunOnCpu(const LinearV2Grad& linear);
void RunOnCpu(const LinearParamGrad& grad);

inline Status Launch(const Linear& linear, const Queue& queue) {
  return Launch(linear.Out(), queue);
}
Status Launch(const LinearV2Grad& linear, const Queue& queue);
Status Launch(const LinearParamGrad& grad, const Queue& queue);

}  // namespace paddle_ext::linear
