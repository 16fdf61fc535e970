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
#include "common/convert.h"
#include "op/checks.h"
#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {

inline std::vector<Attr> WithFeatures(std::vector<Attr> attrs) {
  attrs.insert(attrs.end(), {{"in_features", AttrType::kInt}, {"out_features", AttrType::kInt}});
  return attrs;
}

// `Weight` reads a family's tensors from a call:
//   CheckShapes(call)          checks them, and returns their WeightSizes
//   CheckDtypes(call)          checks them, and returns the scales
//   Visit(call, body)          calls body(format) with the format that they are in
//   ExecuteGrad(call, kernel)  runs the kernel for x's gradient, or another that the call asks for
template <typename Weight>
class LinearSteps {
 protected:
  static bool IsLayer(const Call& call) { return call.has_attr("in_features"); }

  // x, or out_grad in a gradient op that does not read x.
  static const Arg& Activation(const Call& call) {
    return call["x"] ? call["x"] : call["out_grad"];
  }

  static Dtype GemmDtype(const Call& call, Dtype scale_dtype) {
    return Activation(call).dtype == Dtype::kFloat16 ? scale_dtype : Dtype::kBFloat16;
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

  // The data of `arg` with this dtype and last size: its own, or else a padded and cast copy.
  static const void* Read(const Call& call, const Arg& arg, Dtype dtype, int64_t width) {
    if (!arg || (arg.dtype == dtype && arg.shape.back() == width)) return arg.data;
    void* copy = call.device->Scratch(arg.rows() * width * SizeOf(dtype));
    call.Execute(
        Convert{arg.rows(), {arg.data, arg.dtype, arg.shape.back()}, {copy, dtype, width}});
    return copy;
  }

  // The reverse of Read, for an output that `compute(data)` writes.
  template <typename Compute>
  static void Write(const Call& call, const Arg& arg, Dtype dtype, int64_t width, Compute compute) {
    if (!arg || arg.numel() == 0) return;
    if (arg.dtype == dtype && arg.shape.back() == width) return compute(arg.data);
    void* copy = call.device->Scratch(arg.rows() * width * SizeOf(dtype));
    compute(copy);
    call.Execute(
        Convert{arg.rows(), {copy, dtype, width}, {arg.data, arg.dtype, arg.shape.back()}});
  }

  // Gives the kernel's weight the kernel's dtype. A further launch would slow decoding by a fifth,
  // so the direct mainloop rounds the scales as it reads them. The others get a rounded copy. They
  // may start before that copy is complete, but read no scale until WaitForPreviousKernel().
  template <typename Format>
  static Kernel<Format> WithRoundedScales(const Call& call, Kernel<Format> kernel) {
    if (kernel.weight.dtype == kernel.dtype) return kernel;
    kernel.weight.dtype = kernel.dtype;
    if constexpr (Format::Cost(false).piece_depth > 0) {
      const Gpu* gpu = call.device->gpu();
      kernel.weight.has_fp16_scales = gpu && kernel.MakePlan(*gpu).mainloop == Mainloop::kDirect;
      if (kernel.weight.has_fp16_scales) return kernel;
    }
    const Arg& scale = Weight::CheckDtypes(call);
    kernel.weight.SetScales(Read(call, scale, kernel.dtype, scale.shape.back()));
    return kernel;
  }

  // The next three take the weight as it is stored, and x and dy as Read returns them.
  template <typename Format>
  static void WriteOut(const Call& call, const Format& weight, const void* x,
                       const LowRank& update) {
    const Dtype dtype = GemmDtype(call, weight.dtype);
    const WeightSizes sizes = weight.sizes();
    Write(call, call["out"], dtype, sizes.n, [&](void* out) {
      const LowRankUpdate epilogue{{Read(call, call["bias"], dtype, sizes.n)}, update};
      const Problem problem{dtype, false, call["x"].rows(), sizes.k, sizes.n, x, out};
      call.Execute(WithRoundedScales<Format>(call, {problem, weight, Dense{}, epilogue}));
    });
  }

  template <typename Format>
  static void WriteBiasGrad(const Call& call, const Format& weight, const void* dy) {
    const Dtype dtype = GemmDtype(call, weight.dtype);
    const int64_t n = weight.sizes().n;
    Write(call, call["bias_grad"], dtype, n, [&](void* bias_grad) {
      call.Execute(ColumnSum{dtype, call["out_grad"].rows(), n, dy, bias_grad});
    });
  }

  template <typename Format>
  static void MultiplyGrad(const Call& call, const Format& weight, const void* dy, void* dx,
                           const LowRank& update) {
    const auto [k, n] = weight.sizes();
    const Dtype dtype = GemmDtype(call, weight.dtype);
    const Problem problem{dtype, true, call["out_grad"].rows(), n, k, dy, dx};
    Weight::ExecuteGrad(call,
                        WithRoundedScales<Format>(call, {problem, weight, Dense{}, {{}, update}}));
  }

  static void RunForward(const Call& call) {
    Weight::Visit(call, [&](auto weight) {
      const Dtype dtype = GemmDtype(call, weight.dtype);
      WriteOut(call, weight, Read(call, call["x"], dtype, weight.sizes().k), {});
    });
  }

  static void RunGrad(const Call& call) {
    if (call["out_grad"].numel() == 0) return call.ZeroOutputs();
    Weight::Visit(call, [&](auto weight) {
      const Dtype dtype = GemmDtype(call, weight.dtype);
      const void* dy = Read(call, call["out_grad"], dtype, weight.sizes().n);
      WriteBiasGrad(call, weight, dy);
      Write(call, call["x_grad"], dtype, weight.sizes().k,
            [&](void* dx) { MultiplyGrad(call, weight, dy, dx, {}); });
    });
  }

 public:
  static constexpr Steps kForward{InferShapes, InferDtypes, RunForward};
  static constexpr Steps kGrad{InferShapes, InferDtypes, RunGrad};
};

}  // namespace paddle_ext::quantized_gemm
