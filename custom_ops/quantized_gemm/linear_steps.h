// The steps of an op out = x @ W + bias on a packed weight, and of its gradient.
//
// Each format family has two such ops. The first mirrors upstream: its tensors have the weight's
// sizes and dtype. The second is all that a quantized nn layer runs. It has the attributes
// in_features and out_features, which are W's sizes before padding, and takes x and bias in any
// float dtype. It pads and casts them itself, and returns its result in x's dtype.
//
// A layer multiplies in fp16 only if both x and the scales are fp16, and otherwise in bf16, which
// has the range of fp32. fp16 scales are then rounded to bf16 in each call.
#pragma once

#include "common/column_sum.h"
#include "op/checks.h"
#include "op/converted.h"
#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {

inline std::vector<Attr> WithFeatures(std::vector<Attr> attrs) {
  attrs.insert(attrs.end(), {{"in_features", AttrType::kInt}, {"out_features", AttrType::kInt}});
  return attrs;
}

// A weight of any format, for the ops that take several layers (layers/layer.h). Each function
// reads the weight from a call.
struct WeightSteps {
  WeightSizes (*features)(const Call&);  // Checks the shapes, and returns the sizes of x and out.
  WeightSizes (*stored)(const Call&);    // The same with their padding.
  Dtype (*gemm_dtype)(const Call&, const Arg& x);  // Checks the dtypes.
  // With groups, each of the call's tensors is the first of a stack.
  void (*multiply)(const Call&, const Problem&, const LowRankUpdate&, const TokenGroups&);
  // Whether this forward may have LowRankUpdate::onto_out.
  bool (*can_gate)(const Call&, const Problem&, const LowRankUpdate&);
  bool is_float = false, is_transposed = false;
};

// `Weight` reads a family's tensors from a call:
//   CheckShapes(call)          checks them, and returns their WeightSizes
//   CheckDtypes(call)          checks them, and returns the scales
//   Visit(call, body)          calls body(format) with the format that they are in
//   ExecuteGrad(call, kernel)  runs the kernel for x's gradient, or another that the call asks for
template <typename Weight>
class LinearSteps {
  static bool IsLayer(const Call& call) { return call.has_attr("in_features"); }

  // x, or out_grad in a gradient op that does not read x.
  static const Arg& Activation(const Call& call) {
    return call["x"] ? call["x"] : call["out_grad"];
  }

  static Dtype GemmDtype(const Call& call, const Arg& x) {
    const Arg& scale = Weight::CheckDtypes(call);
    CheckDtype(scale, kHalfTypes);
    return x.dtype == Dtype::kFloat16 ? scale.dtype : Dtype::kBFloat16;
  }

  // The sizes that x and out have.
  static WeightSizes CheckFeatures(const Call& call) {
    const WeightSizes stored = Weight::CheckShapes(call);
    if (!IsLayer(call)) return stored;
    const auto check = [&](const char* name, int64_t most) {
      const int64_t size = call.attr<int>(name);
      if (size >= 0 && (most < 0 || size <= most)) return size;
      Refuse(name, " is ", size, "; it must be from 0 to ", most, ", the packed weight's size");
    };
    return {check("in_features", stored.k), check("out_features", stored.n)};
  }

  static void InferShapes(Call& call) {
    const Arg &x = call["x"], &out_grad = call["out_grad"];
    const auto [k, n] = CheckFeatures(call);
    CheckHasAxis(x);
    CheckHasAxis(out_grad);
    const Shape& leading = Activation(call).shape;
    CheckShape(x, WithLastSize(leading, k), "the last size is the weight's K");
    CheckShape(out_grad, WithLastSize(leading, n), "the shape of out");
    CheckShape(call["bias"], {n}, "the weight's N");
    call.SetShape("out", WithLastSize(leading, n));
    call.SetShape("x_grad", WithLastSize(leading, k));
    call.SetShape("bias_grad", {n});
  }

  static void InferDtypes(Call& call) {
    const Arg &first = Activation(call), &bias = call["bias"];
    CheckDtype(first, IsLayer(call) ? kFloatTypes : kHalfTypes);
    const Arg& scale = Weight::CheckDtypes(call);
    if (!IsLayer(call) && SizeOf(scale.dtype) != 2) CheckSameDtype(scale, first);
    CheckDtype(scale, kHalfTypes);
    for (const Arg* arg : {&first, &bias, &call["out_grad"]}) {
      IsLayer(call) ? CheckDtype(*arg, kFloatTypes) : CheckSameDtype(*arg, scale);
    }
    for (Arg& output : call.outputs) output.dtype = first.dtype;
    if (bias) call.SetDtype("bias_grad", bias.dtype);
  }

  // Gives the kernel's weight the kernel's dtype. A further launch would slow decoding by a fifth,
  // so the direct mainloop rounds the scales as it reads them. The others get a rounded copy. They
  // may start before that copy is complete, but read no scale until WaitForPreviousKernel().
  template <typename Format>
  static Kernel<Format> WithRoundedScales(const Call& call, Kernel<Format> kernel) {
    if (kernel.weight.dtype == kernel.dtype) return kernel;
    kernel.weight.dtype = kernel.dtype;
    if constexpr (Format::Cost(false).step_depth > 0 && !Format::Cost(false).has_levels) {
      const Gpu* gpu = call.device->gpu();
      kernel.weight.has_fp16_scales = gpu && kernel.MakePlan(*gpu).mainloop == Mainloop::kDirect;
      if (kernel.weight.has_fp16_scales) return kernel;
    }
    Arg scale = Weight::CheckDtypes(call);
    scale.shape.insert(scale.shape.begin(), kernel.scheduler.groups.groups);
    kernel.weight.SetScales(ReadAs(call, scale, kernel.dtype, scale.shape.back()));
    return kernel;
  }

  static void Multiply(const Call& call, const Problem& problem, const LowRankUpdate& epilogue,
                       const TokenGroups& groups = {}) {
    Weight::Visit(call, [&](auto weight) {
      weight.SetMatrices(groups.groups);
      const auto kernel =
          WithRoundedScales<decltype(weight)>(call, {problem, weight, {groups}, epilogue});
      problem.backward ? Weight::ExecuteGrad(call, kernel) : call.Execute(kernel);
    });
  }

  static bool CanGate(const Call& call, const Problem& problem, const LowRankUpdate& epilogue) {
    bool is_fused = true;
    if (const Gpu* gpu = call.device->gpu()) {
      Weight::Visit(call, [&](auto weight) {
        const Kernel<decltype(weight)> kernel{problem, weight, {}, epilogue};
        is_fused = kernel.MakePlan(*gpu).mainloop != Mainloop::kDequantize;
      });
    }
    return is_fused;
  }

  static void RunForward(const Call& call) {
    const Arg& x = call["x"];
    const Dtype dtype = GemmDtype(call, x);
    const WeightSizes sizes = Weight::CheckShapes(call);
    const void* in = ReadAs(call, x, dtype, sizes.k);
    WriteAs(call, call["out"], dtype, sizes.n, [&](void* out) {
      Multiply(call, {dtype, false, x.rows(), sizes.k, sizes.n, in, out},
               {{ReadAs(call, call["bias"], dtype, sizes.n)}});
    });
  }

  static void RunGrad(const Call& call) {
    const Arg& out_grad = call["out_grad"];
    if (out_grad.numel() == 0) return call.ZeroOutputs();
    const Dtype dtype = GemmDtype(call, Activation(call));
    const WeightSizes sizes = Weight::CheckShapes(call);
    const void* dy = ReadAs(call, out_grad, dtype, sizes.n);
    WriteAs(call, call["bias_grad"], dtype, sizes.n, [&](void* bias_grad) {
      call.Execute(ColumnSum{dtype, out_grad.rows(), sizes.n, dy, bias_grad});
    });
    WriteAs(call, call["x_grad"], dtype, sizes.k, [&](void* dx) {
      Multiply(call, {dtype, true, out_grad.rows(), sizes.n, sizes.k, dy, dx}, {});
    });
  }

 public:
  static constexpr Steps kForward{InferShapes, InferDtypes, RunForward};
  static constexpr Steps kGrad{InferShapes, InferDtypes, RunGrad};
  static constexpr WeightSteps kWeight{CheckFeatures, Weight::CheckShapes, GemmDtype, Multiply,
                                       CanGate};
};

}  // namespace paddle_ext::quantized_gemm
