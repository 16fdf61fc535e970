// Paddle's built-in layer_norm, rms_norm and fused_rms_norm_ext, and their gradients.
#include <algorithm>

#include "binding/builtin.h"
#include "binding/checks.h"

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

const Names kForward = {"x",   "scale", "bias",    "epsilon", "begin_norm_axis",
                        "out", "mean",  "variance"};
const Names kBackward = {"x",        "scale",      "bias",     "mean",
                         "variance", "out_grad",   "epsilon",  "begin_norm_axis",
                         "x_grad",   "scale_grad", "bias_grad"};
const Names kAll = {"2.6.2", "3.0.0", "3.2.2", "3.3.1"};

// After 3.3.1, epsilon is a double.
const Kernel kLayerNorm = Norm("layer_norm", kForward, kAll, AdaptLayerNorm);
const Kernel kLayerNormGrad = Norm("layer_norm_grad", kBackward, kAll, AdaptLayerNorm);
const Kernel kLaterLayerNorm = Norm("layer_norm", kForward, {}, AdaptLayerNorm);
const Kernel kLaterLayerNormGrad = Norm("layer_norm_grad", kBackward, {}, AdaptLayerNorm);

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

const bool kOffered[] = {
    Offer<kLayerNorm, In, MaybeIn, MaybeIn, float, int, Out, Out, Out>(),
    Offer<kLayerNormGrad, In, MaybeIn, MaybeIn, In, In, In, float, int, Out, Out, Out>(),
    Offer<kLaterLayerNorm, In, MaybeIn, MaybeIn, double, int, Out, Out, Out>(),
    Offer<kLaterLayerNormGrad, In, MaybeIn, MaybeIn, In, In, In, double, int, Out, Out, Out>(),
    Offer<kRmsNorm, In, MaybeIn, Sizes, double, Out, Out>(),
    Offer<kRmsNormGrad, In, MaybeIn, In, In, Sizes, double, Out, Out>(),
    Offer<kFused, In, In, float, Out, Out>(),
    Offer<kFusedGrad, In, In, In, In, float, Out, Out>()};

}  // namespace
}  // namespace paddle_ext::layer_norm
