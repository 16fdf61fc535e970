// layer_norm and rms_norm, each also with a residual, and their gradients. The ops differ only in
// which arguments they have, so they share one set of steps.
#include "layer_norm/layer_norm.h"
#include "op/checks.h"
#include "op/register.h"

namespace paddle_ext::layer_norm {
namespace {

// The tensor that was normalized, as a gradient sees it.
const Arg& Normalized(const Call& call) { return call["x"] ? call["x"] : call["sum"]; }

NormVariant CheckVariant(const Call& call) {
  return static_cast<NormVariant>(CheckOption(call, "variant", {"auto", "fast", "generic"}));
}

void InferShapes(Call& call) {
  const Arg& x = Normalized(call);
  const int axis = call.attr<int>("begin_norm_axis");
  const double epsilon = call.attr<double>("epsilon");
  if (axis < 1 || axis >= x.rank()) {
    Refuse("begin_norm_axis is ", axis, " and x has shape ", x.shape,
           "; it must be above 0 and below the rank of x");
  }
  if (!(epsilon >= 0 && epsilon <= 1e-3f)) {
    Refuse("epsilon is ", epsilon, "; it must be from 0 to 0.001");
  }
  CheckVariant(call);

  const Shape rows(x.shape.begin(), x.shape.begin() + axis);
  for (const char* name : {"out", "sum", "x_grad", "residual_grad"}) call.SetShape(name, x.shape);
  for (const char* name : {"mean", "variance"}) call.SetShape(name, rows);
  const Shape width{x.Count(axis, x.rank())};
  CheckShape(call["scale"], width, "the size of the normalized axes");
  CheckShape(call["bias"], width, "the size of the normalized axes");
  call.SetShape("scale_grad", call["scale"] ? call["scale"].shape : width);
  call.SetShape("bias_grad", call["bias"] ? call["bias"].shape : width);
  for (const char* name : {"residual", "out_grad", "sum_grad"}) {
    CheckShape(call[name], x.shape, "the shape of x");
  }
  for (const char* name : {"mean", "variance"}) {
    if (Matches(call[name].shape, {x.Count(0, axis)})) continue;  // It may be flattened.
    CheckShape(call[name], rows, "the axes of x before begin_norm_axis");
  }
}

Dtype ParamDtype(const Call& call) {
  return (call["scale"] ? call["scale"] : call["bias"] ? call["bias"] : Normalized(call)).dtype;
}

void InferDtypes(Call& call) {
  const Arg& x = Normalized(call);
  const Dtype wide = AccumulatorOf(x.dtype);
  CheckDtype(x, kFloatTypes);
  for (const char* name : {"residual", "out_grad", "sum_grad"}) CheckSameDtype(call[name], x);
  for (const char* name : {"scale", "bias"}) {
    wide == x.dtype ? CheckSameDtype(call[name], x) : CheckDtype(call[name], {x.dtype, wide});
  }
  CheckSameDtype(call["bias"], call["scale"]);

  for (const char* name : {"out", "sum", "x_grad", "residual_grad"}) call.SetDtype(name, x.dtype);
  for (const char* name : {"scale_grad", "bias_grad"}) call.SetDtype(name, ParamDtype(call));
  for (const char* name : {"mean", "variance"}) {
    call.SetDtype(name, wide);
    CheckDtype(call[name], {wide});
  }
}

NormProblem ProblemOf(const Call& call) {
  const Arg& x = Normalized(call);
  const int axis = call.attr<int>("begin_norm_axis");
  return {x.dtype,
          ParamDtype(call),
          x.Count(0, axis),
          x.Count(axis, x.rank()),
          call.attr<double>("epsilon"),
          CheckVariant(call)};
}

template <typename Norm>
void Execute(const Call& call, const Norm& norm) {
  if (norm.rows == 0 || norm.width == 0) return call.ZeroOutputs();
  const Gpu* gpu = call.device->gpu();
  if (gpu && norm.variant == NormVariant::kFast && !UsesFast(norm, *gpu)) {
    Refuse("variant is 'fast', and a row of ", norm.width, " ", norm.dtype,
           " elements does not fit on an sm_", gpu->arch, " chip; it must be 'auto' or 'generic'");
  }
  call.Execute(norm);
}

void RunForward(const Call& call) {
  Execute(call,
          LayerNorm{ProblemOf(call), call["x"].data, call["residual"].data, call["scale"].data,
                    call["bias"].data, call["sum"].data, call["out"].data, call["mean"].data,
                    call["variance"].data, call.attr_or("variance_is_rstd", false)});
}

void RunGrad(const Call& call) {
  if (!call["out_grad"]) {  // Only the sum was used, and its gradient passes straight through.
    call.ZeroOutputs();
    for (const char* name : {"x_grad", "residual_grad"}) {
      const Arg &to = call[name], &from = call["sum_grad"];
      if (to && from) call.device->Copy(to.data, from.data, to.bytes());
    }
    return;
  }
  Execute(call, LayerNormGrad{ProblemOf(call), Normalized(call).data, call["scale"].data,
                              call["mean"].data, call["variance"].data, call["out_grad"].data,
                              call["sum_grad"].data, call.attr_or("variance_is_rstd", false),
                              call["x_grad"].data, call["residual_grad"].data,
                              call["scale_grad"].data, call["bias_grad"].data});
}

const std::vector<Attr> kAttrs = {{"epsilon", AttrType::kDouble},
                                  {"begin_norm_axis", AttrType::kInt},
                                  {"variant", AttrType::kString}};

constexpr Steps kForwardSteps{InferShapes, InferDtypes, RunForward};
const Input kScale = Optional("scale"), kBias = Optional("bias");

const Op kLayerNorm{
    "layer_norm", {{"x"}, kScale, kBias}, {"out", "mean", "variance"}, kAttrs, kForwardSteps};
const Op kAddLayerNorm{"add_layer_norm",
                       {{"x"}, {"residual"}, kScale, kBias},
                       {"out", "sum", "mean", "variance"},
                       kAttrs,
                       kForwardSteps};
const Op kRmsNorm{"rms_norm", {{"x"}, kScale}, {"out", "variance"}, kAttrs, kForwardSteps};
const Op kAddRmsNorm{"add_rms_norm",
                     {{"x"}, {"residual"}, kScale},
                     {"out", "sum", "variance"},
                     kAttrs,
                     kForwardSteps};
const Op kGrad{"layer_norm_backward",
               {{"x"}, kScale, kBias, {"mean"}, {"variance"}, {"out_grad"}},
               {},
               {kAttrs[0], kAttrs[1], kAttrs[2], {"variance_is_rstd", AttrType::kBool}},
               {InferShapes, InferDtypes, RunGrad}};

// All kCount inputs are differentiable, and every gradient reads the same tensors.
template <const Op& kOp, int kCount>
bool RegisterNorm() {
  const bool adds = kOp.outputs[1] == "sum";
  Gradient gradients[kCount];
  for (int i = 0; i < kCount; ++i) {
    gradients[i] = {kOp.inputs.at(i).name,
                    {adds ? "sum" : "x", "scale", "bias", "mean", "variance"}};
  }
  const std::vector<Input> both = {Optional("out_grad"), Optional("sum_grad")},
                           one = {{"out_grad"}};
  return RegisterDifferentiable<kOp>(gradients, adds ? both : one, kGrad.steps);
}

const bool kRegistered[] = {RegisterNorm<kLayerNorm, 3>(), RegisterNorm<kAddLayerNorm, 4>(),
                            RegisterNorm<kRmsNorm, 2>(), RegisterNorm<kAddRmsNorm, 3>(),
                            RegisterCallableGrad<kGrad>({"x", "scale", "bias"})};

}  // namespace
}  // namespace paddle_ext::layer_norm
