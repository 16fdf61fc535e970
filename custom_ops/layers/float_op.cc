// A float weight as a Layer's; and lora_layer, which is such a weight[K, N] with an adapter.
//
// The product and the update are two GEMMs, of which the second adds to the result of the first.
#include <utility>

#include "layers/lora_op.h"

namespace paddle_ext::layers {
namespace {

template <bool kTransposed>
WeightSizes SizesOf(const Call& call) {
  const Arg& weight = call["weight"];
  CheckRank(weight, 2, kTransposed ? "[N, K]" : "[K, N]");
  return {weight.shape[kTransposed], weight.shape[!kTransposed]};
}

Dtype GemmDtype(const Call& call, const Arg& x) {
  for (const char* name : {"weight", "bias"}) CheckSameDtype(call[name], x);
  return x.dtype;
}

// A GPU's long 16-bit GEMM hides its read of `out`, so there it follows the update. Otherwise it
// goes first, so that an update of zero changes no bit.
template <bool kTransposed>
void Multiply(const Call& call, const Problem& problem, const LowRankUpdate& epilogue,
              const TokenGroups&) {
  const auto& [dtype, backward, m, depth, width, in, out, first_channel] = problem;
  const Arg& weight = call["weight"];
  Gemm first{dtype, m,           width,
             depth, {in, depth}, {weight.data, weight.shape[1], kTransposed != backward},
             out,   width};
  first.allow_tf32 = call.attr<bool>("allow_tf32");
  const Gpu* gpu = call.device->gpu();
  if (gpu) first.workspace_bytes = WorkspaceToSplit(m, width, depth, *gpu);
  Gemm second = epilogue.update.Into(dtype, m, width, out);
  if (epilogue.update.rank > 0 && gpu && SizeOf(dtype) == 2) std::swap(first, second);
  first.bias = epilogue.bias, first.accumulate = epilogue.onto_out, second.accumulate = true;
  call.Execute(first);
  if (epilogue.update.rank > 0) call.Execute(second);
}

template <bool kTransposed>
constexpr WeightSteps kSteps{
    SizesOf<kTransposed>,
    SizesOf<kTransposed>,
    GemmDtype,
    Multiply<kTransposed>,
    [](const Call&, const Problem&, const LowRankUpdate&) { return false; },
    true,
    kTransposed};

void InferShapes(Call& call) {
  const Arg &x = call["x"], &out_grad = call["out_grad"];
  CheckHasAxis(x);
  CheckHasAxis(out_grad);
  const auto [k, n] = SizesOf<false>(call);
  const Shape& leading = x ? x.shape : out_grad.shape;
  CheckShape(x, WithLastSize(leading, k), "the last size is the weight's K");
  CheckShape(out_grad, WithLastSize(leading, n), "the shape of out");
  call.SetShape("out", WithLastSize(leading, n));
  call.SetShape("x_grad", WithLastSize(leading, k));
  call.SetShape("weight_grad", {k, n});
  call.SetShape("bias_grad", {n});
}

void InferDtypes(Call& call) {
  const Arg& first = call["x"] ? call["x"] : call["out_grad"];
  CheckSameDtype(call["out_grad"], first);
  for (Arg& output : call.outputs) output.dtype = first.dtype;
}

constexpr Steps kBaseSteps{InferShapes, InferDtypes, nullptr};

const Op kBase{
    "", {{"x"}, {"weight"}, Optional("bias")}, {"out"}, {{"allow_tf32", AttrType::kBool}}};
const Op kLayer = WithAdapter("lora_layer", kBase, kLoraSteps<kBaseSteps, kSteps<false>>);

const bool kRegistered = RegisterDifferentiable<kLayer>({{"x", Saving({"weight"})},
                                                         {"weight", Saving({"weight", "x"})},
                                                         {"bias", Saving({"weight"})},
                                                         {"lora_a", Saving({"weight", "x"})},
                                                         {"lora_b", Saving({"weight", "hidden"})}},
                                                        {{"out_grad"}}, kLayer.steps);

}  // namespace

const WeightSteps kFloatWeight = kSteps<false>, kTransposedWeight = kSteps<true>;

}  // namespace paddle_ext::layers
