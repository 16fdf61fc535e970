// lora_layer: a linear layer on a float weight[K, N], with an adapter.
//
// The product and the update are two GEMMs, of which the second adds to the result of the first.
#include <utility>

#include "linear/linear.h"
#include "lora/steps.h"

namespace paddle_ext::lora {
namespace {

void InferShapes(Call& call) {
  const Arg &x = call["x"], &weight = call["weight"], &out_grad = call["out_grad"];
  CheckHasAxis(x);
  CheckHasAxis(out_grad);
  CheckRank(weight, 2, "[K, N]");
  const int64_t k = weight.shape[0], n = weight.shape[1];
  const Shape& leading = x ? x.shape : out_grad.shape;
  CheckShape(x, WithLastSize(leading, k), "the last size is the weight's K");
  CheckShape(out_grad, WithLastSize(leading, n), "the shape of out");
  CheckShape(call["bias"], {n}, "the weight's N");
  call.SetShape("out", WithLastSize(leading, n));
  call.SetShape("x_grad", WithLastSize(leading, k));
  call.SetShape("weight_grad", {k, n});
  call.SetShape("bias_grad", {n});
  InferAdapterShapes(call, {k, n});
}

void InferDtypes(Call& call) {
  const Arg& first = call["x"] ? call["x"] : call["out_grad"];
  CheckDtype(first, kFloatTypes);
  for (const char* name : {"weight", "bias", "out_grad"}) CheckSameDtype(call[name], first);
  for (Arg& output : call.outputs) output.dtype = first.dtype;
  InferAdapterDtypes(call, first.dtype);
}

// `out` is the output or its gradient.
linear::LinearProblem ProblemOf(const Call& call, const Arg& out) {
  const Arg& weight = call["weight"];
  return {out.dtype,
          out.rows(),
          weight.shape[0],
          weight.shape[1],
          false,
          false,
          call.attr<bool>("allow_tf32"),
          call["x"].data,
          weight.data};
}

// out = main + update. A GPU's long 16-bit GEMM hides its read of `out`, so there it goes second.
// Otherwise it goes first, so that an update of zero changes no bit.
void ExecuteWithUpdate(const Call& call, Gemm main, const LowRank& update) {
  if (update.rank == 0) return call.Execute(main);
  Gemm first = main, second = update.Into(main.dtype, main.m, main.n, main.out);
  if (call.device->gpu() && SizeOf(main.dtype) == 2) {
    std::swap(first, second);
    std::swap(first.bias, second.bias);
  }
  second.accumulate = true;
  call.Execute(first);
  call.Execute(second);
}

void RunForward(const Call& call) {
  const linear::Linear base{ProblemOf(call, call["out"]), call["bias"].data, call["out"].data};
  const Adapters adapters(call, base.dtype, base.m, {base.k, base.n});
  ExecuteWithUpdate(call, base.Out(), adapters.Forward(base.input));
}

void RunGrad(const Call& call) {
  const Arg& out_grad = call["out_grad"];
  if (out_grad.numel() == 0) return call.ZeroOutputs();
  linear::LinearV2Grad base{ProblemOf(call, out_grad), out_grad.data, call["x_grad"].data,
                            call["weight_grad"].data, call["bias_grad"].data};
  const Adapters adapters(call, base.dtype, base.m, {base.k, base.n});
  adapters.Backward(base.input, base.out_grad, base.input_grad, [&](const LowRank& update) {
    ExecuteWithUpdate(call, base.InputGrad(), update);
  });
  base.input_grad = nullptr;
  if (base.weight_grad || base.bias_grad) call.Execute(base);
}

const Op kBase{
    "", {{"x"}, {"weight"}, Optional("bias")}, {"out"}, {{"allow_tf32", AttrType::kBool}}};
const Op kLayer = WithAdapter("lora_layer", kBase, {InferShapes, InferDtypes, RunForward});

const bool kRegistered =
    RegisterDifferentiable<kLayer>({{"x", Saving({"weight"})},
                                    {"weight", Saving({"weight", "x"})},
                                    {"bias", Saving({"weight"})},
                                    {"lora_a", Saving({"weight", "x"})},
                                    {"lora_b", Saving({"weight", "hidden"})}},
                                   {{"out_grad"}}, {InferShapes, InferDtypes, RunGrad});

}  // namespace
}  // namespace paddle_ext::lora
