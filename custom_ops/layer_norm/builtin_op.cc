// Paddle's built-in layer_norm, rms_norm and fused_rms_norm_ext, and their gradients.
#include <algorithm>

#include "builtin/override.h"
#include "op/checks.h"

namespace paddle_ext::layer_norm {
namespace {

using namespace builtin;

void AdaptLayerNorm(Call& call) { call.attrs.emplace_back("variant", std::string("auto")); }

// Paddle's RMS norms save the inverse standard deviation, and give the scale and that statistic
// other ranks than we do. So x is seen as a matrix, of which its last `axes` axes make a row.
void AdaptRmsNorm(Call& call, int axes) {
  const Shape shape = call["x"].shape;
  const int axis = shape.size() - axes;
  if (axis < 0) Refuse("x has shape ", shape, "; it must have ", axes, " axes or more");
  const int64_t rows = call["x"].Count(0, axis), width = call["x"].Count(axis, shape.size());
  CheckShape(call["out_grad"], shape, "the shape of x");
  for (Arg& arg : call.inputs) {
    const bool is_matrix = arg.name == "x" || arg.name == "out_grad";
    arg.shape = is_matrix ? Shape{rows, width} : Shape{arg.numel()};
  }
  call.attrs.insert(call.attrs.end(), {{"begin_norm_axis", 1}, {"variance_is_rstd", true}});
  AdaptLayerNorm(call);
}

void AdaptToLastAxis(Call& call) { AdaptRmsNorm(call, 1); }

void AdaptToShape(Call& call) {
  const Shape sizes = call.attr<Shape>("normalized_shape"), shape = call["x"].shape;
  if (std::mismatch(sizes.rbegin(), sizes.rend(), shape.rbegin(), shape.rend()).first !=
      sizes.rend()) {
    Refuse("normalized_shape is ", sizes, " and x has shape ", shape, "; it must be x's last axes");
  }
  AdaptRmsNorm(call, sizes.size());
}

HostTensor Zeros(Shape shape, Dtype dtype) {
  const Arg arg{{}, true, shape, dtype};
  return {shape, dtype, std::string(arg.bytes(), 0)};
}

// For some widths and dtypes, Paddle's forward saves 1 / sqrt(variance + epsilon) in `variance`.
// Such a layer norm is left to Paddle in both directions, so that its forward and its gradient
// agree whichever of them ran while we were enabled. The rule differs between releases, so we run
// Paddle's forward on rows of zeros, whose variance is zero.
std::optional<Probe> ProbeForVariance(const Call& call) {
  const Arg &x = call["x"], &scale = call["scale"], &bias = call["bias"];
  const int axis = call.attr<int>("begin_norm_axis");
  if (axis < 1 || axis >= x.rank() || x.numel() == 0) return std::nullopt;
  const int64_t width = x.Count(axis, x.rank());
  const auto make_sample = [&call, width] {
    const Dtype dtype = call["x"].dtype;
    const HostTensor rows = Zeros({2, width}, dtype), statistic = Zeros({2}, AccumulatorOf(dtype));
    Sample sample{{{"x", rows}, {"out", rows}, {"mean", statistic}, {"variance", statistic}},
                  {{"epsilon", 1e-5}, {"begin_norm_axis", 1}}};
    for (const char* name : {"scale", "bias"}) {
      if (call[name]) sample.tensors[name] = Zeros({width}, call[name].dtype);
    }
    return sample;
  };
  const auto saves_variance = [](const HostTensors& outputs) {
    return outputs.at("variance").bytes.find_first_not_of('\0') == std::string::npos;
  };
  return Probe{"layer_norm",
               {width, static_cast<int>(scale.dtype), static_cast<int>(bias.dtype)},
               make_sample,
               saves_variance};
}

Kernel Norm(std::string name, Names arguments, Names tested_on, void (*adapt)(Call&),
            std::vector<Dtype> dtypes = kFloatTypes) {
  const bool is_gradient = arguments.back().find("_grad") != std::string::npos;
  return {name,
          is_gradient ? "layer_norm_backward" : "layer_norm",
          arguments,
          dtypes,
          tested_on,
          adapt,
          is_gradient ? Names{"bias"} : Names{}};
}

Kernel LayerNormKernel(std::string name, Names arguments, Names tested_on) {
  Kernel kernel = Norm(name, arguments, tested_on, AdaptLayerNorm);
  kernel.reserving_flag = "use_apex_layer_norm_kernel";
  kernel.probe_for = ProbeForVariance;
  return kernel;
}

const Names kForward = {"x",   "scale", "bias",    "epsilon", "begin_norm_axis",
                        "out", "mean",  "variance"};
const Names kGrad = {"x",       "scale",           "bias",   "mean",       "variance", "out_grad",
                     "epsilon", "begin_norm_axis", "x_grad", "scale_grad", "bias_grad"};
const Names kAll = {"2.6.2", "3.0.0", "3.2.2", "3.3.1"};

// After 3.3.1, epsilon is a double.
const Kernel kLayerNorm = LayerNormKernel("layer_norm", kForward, kAll);
const Kernel kLayerNormGrad = LayerNormKernel("layer_norm_grad", kGrad, kAll);
const Kernel kLaterLayerNorm = LayerNormKernel("layer_norm", kForward, {});
const Kernel kLaterLayerNormGrad = LayerNormKernel("layer_norm_grad", kGrad, {});

// Before 3.3, `rms_norm` is another op, with a residual and quantization.
const Kernel kRmsNorm =
    Norm("rms_norm", {"x", "scale", "normalized_shape", "epsilon", "out", "variance"}, {"3.3.1"},
         AdaptToShape);
const Kernel kRmsNormGrad = Norm(
    "rms_norm_grad",
    {"x", "scale", "variance", "out_grad", "normalized_shape", "epsilon", "x_grad", "scale_grad"},
    {"3.3.1"}, AdaptToShape);
const std::vector<Dtype> kNarrowTypes = {Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32};
const Kernel kFused = Norm("fused_rms_norm_ext", {"x", "scale", "epsilon", "out", "variance"},
                           {"3.2.2", "3.3.1"}, AdaptToLastAxis, kNarrowTypes);
const Kernel kFusedGrad =
    Norm("fused_rms_norm_ext_grad",
         {"x", "scale", "variance", "out_grad", "epsilon", "x_grad", "scale_grad"},
         {"3.2.2", "3.3.1"}, AdaptToLastAxis, kNarrowTypes);

const bool kRegistered[] = {
    RegisterOverride<kLayerNorm, In, MaybeIn, MaybeIn, float, int, Out, Out, Out>(),
    RegisterOverride<kLayerNormGrad, In, MaybeIn, MaybeIn, In, In, In, float, int, Out, Out, Out>(),
    RegisterOverride<kLaterLayerNorm, In, MaybeIn, MaybeIn, double, int, Out, Out, Out>(),
    RegisterOverride<kLaterLayerNormGrad, In, MaybeIn, MaybeIn, In, In, In, double, int, Out, Out,
                     Out>(),
    RegisterOverride<kRmsNorm, In, MaybeIn, Sizes, double, Out, Out>(),
    RegisterOverride<kRmsNormGrad, In, MaybeIn, In, In, Sizes, double, Out, Out>(),
    RegisterOverride<kFused, In, In, float, Out, Out>(),
    RegisterOverride<kFusedGrad, In, In, In, In, float, Out, Out>()};

}  // namespace
}  // namespace paddle_ext::layer_norm
