// The steps of an op out = x @ W + bias on a packed weight, and of its gradient.
#pragma once

#include "binding/checks.h"
#include "common/column_sum.h"
#include "fused/product.h"

namespace paddle_ext {

struct WeightSizes {
  int64_t k, n;
};

// `Format` has its argument struct Gemm, Check(call) for the weight's sizes, Weight(call) for its
// tensors, and InferDtypes.
template <typename Format>
class ProductSteps {
  static void InferShapes(Call& call) {
    const Arg &x = call["x"], &out_grad = call["out_grad"];
    const auto [k, n] = Format::Check(call);
    CheckHasAxis(x);
    CheckHasAxis(out_grad);
    const Shape& leading = x ? x.shape : out_grad.shape;
    CheckShape(x, WithLastSize(leading, k), "the last size is the weight's K");
    CheckShape(out_grad, WithLastSize(leading, n), "the shape of out");
    CheckShape(call["bias"], {n}, "the weight's N");
    call.SetShape("out", WithLastSize(leading, n));
    call.SetShape("x_grad", WithLastSize(leading, k));
    call.SetShape("bias_grad", {n});
  }

  static void Multiply(const Call& call, bool backward, const Arg& in, const void* bias,
                       const Arg& out) {
    if (out.numel() == 0) return;
    const Product product{
        in.dtype, backward, in.Count(0, in.rank() - 1), in.shape.back(), out.shape.back(), in.data,
        bias,     out.data};
    call.Execute(typename Format::Gemm{product, Format::Weight(call)});
  }

  static void RunForward(const Call& call) {
    Multiply(call, false, call["x"], call["bias"].data, call["out"]);
  }

  static void RunBackward(const Call& call) {
    const Arg& dy = call["out_grad"];
    if (dy.numel() == 0) return call.ZeroOutputs();
    if (const Arg& bias_grad = call["bias_grad"]) {
      const int64_t n = bias_grad.numel();
      call.Execute(ColumnSum{dy.dtype, dy.numel() / n, n, dy.data, bias_grad.data});
    }
    if (call["x_grad"]) Multiply(call, true, dy, nullptr, call["x_grad"]);
  }

 public:
  static constexpr Steps kForward{InferShapes, Format::InferDtypes, RunForward};
  static constexpr Steps kBackward{InferShapes, Format::InferDtypes, RunBackward};
};

}  // namespace paddle_ext
