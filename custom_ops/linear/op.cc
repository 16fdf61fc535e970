// linear_v2 and its gradient.
#include "linear/linear.h"
#include "op/checks.h"
#include "op/register.h"

namespace paddle_ext::linear {
namespace {

// A gradient op is given input and weight only where it reads them, so K and N come from whichever
// tensors are there.
struct Sizes {
  int64_t k, n;
};

Sizes SizesOf(const Call& call) {
  const Arg &input = call["input"], &weight = call["weight"];
  if (!weight) return {input ? input.shape.back() : 0, call["out_grad"].shape.back()};
  const bool transposed = call.attr<bool>("transpose_weight");
  return {weight.shape[transposed], weight.shape[!transposed]};
}

void InferShapes(Call& call) {
  const Arg &input = call["input"], &bias = call["bias"], &out_grad = call["out_grad"];
  const bool transposed = call.attr<bool>("transpose_weight");
  CheckHasAxis(input);
  CheckHasAxis(out_grad);
  CheckRank(call["weight"], 2, transposed ? "[N, K]" : "[K, N]");
  const auto [k, n] = SizesOf(call);
  const Shape& leading = input ? input.shape : out_grad.shape;
  CheckShape(input, WithLastSize(leading, k), "the last size is the weight's K");
  CheckShape(out_grad, WithLastSize(leading, n), "the shape of out");
  if (bias.rank() > 1 || bias.numel() != 1) CheckShape(bias, {n}, "the weight's N; or one value");

  call.SetShape("out", WithLastSize(leading, n));
  call.SetShape("input_grad", WithLastSize(leading, k));
  call.SetShape("weight_grad", transposed ? Shape{n, k} : Shape{k, n});
  call.SetShape("bias_grad", bias.shape);
}

void InferDtypes(Call& call) {
  const Arg& first = call["input"] ? call["input"] : call["out_grad"];
  CheckDtype(first, kFloatTypes);
  for (const Arg& input : call.inputs) CheckSameDtype(input, first);
  for (Arg& output : call.outputs) output.dtype = first.dtype;
}

// `out` is the output or its gradient.
LinearProblem ProblemOf(const Call& call, const Arg& out) {
  const auto [k, n] = SizesOf(call);
  return {out.dtype,
          out.rows(),
          k,
          n,
          call.attr<bool>("transpose_weight"),
          call["bias"].numel() != n,
          call.attr<bool>("allow_tf32"),
          call["input"].data,
          call["weight"].data};
}

void RunForward(const Call& call) {
  call.Execute(Linear{ProblemOf(call, call["out"]), call["bias"].data, call["out"].data});
}

void RunGrad(const Call& call) {
  const Arg& out_grad = call["out_grad"];
  if (out_grad.numel() == 0) return call.ZeroOutputs();
  call.Execute(LinearV2Grad{ProblemOf(call, out_grad), out_grad.data, call["input_grad"].data,
                            call["weight_grad"].data, call["bias_grad"].data});
}

const std::vector<Attr> kAttrs = {{"transpose_weight", AttrType::kBool},
                                  {"allow_tf32", AttrType::kBool}};

const Op kForward{"linear_v2",
                  {{"input"}, {"weight"}, Optional("bias")},
                  {"out"},
                  kAttrs,
                  {InferShapes, InferDtypes, RunForward}};
const Op kGrad{"linear_v2_backward",
               {{"input"}, {"weight"}, Optional("bias"), {"out_grad"}},
               {},
               kAttrs,
               {InferShapes, InferDtypes, RunGrad}};

const bool kRegistered[] = {RegisterDifferentiable<kForward>(
                                {{"input", {"weight"}}, {"weight", {"input"}}, {"bias", {"bias"}}},
                                {{"out_grad"}}, kGrad.steps),
                            RegisterCallableGrad<kGrad>({"input", "weight", "bias"})};

}  // namespace
}  // namespace paddle_ext::linear
