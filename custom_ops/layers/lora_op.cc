#include "layers/lora_op.h"

#include "layers/siblings.h"

namespace paddle_ext::layers {
namespace {

// x, or out_grad in a gradient op that does not read x.
const Arg& Activation(const Call& call) { return call["x"] ? call["x"] : call["out_grad"]; }

}  // namespace

Op WithAdapter(std::string name, Op op, const Steps& steps) {
  op.name = std::move(name), op.steps = steps;
  op.inputs.insert(op.inputs.end(), {{"lora_a"}, {"lora_b"}, Optional("seed")});
  op.outputs.push_back("hidden");
  op.attrs.insert(op.attrs.end(), {{"scaling", AttrType::kDouble}, {"dropout", AttrType::kDouble}});
  return op;
}

std::vector<std::string> Saving(std::vector<std::string> base, std::vector<std::string> more) {
  base.insert(base.end(), {"lora_a", "lora_b", "seed"});
  base.insert(base.end(), more.begin(), more.end());
  return base;
}

void InferAdapterShapes(Call& call, const WeightSteps& weight) {
  Layer layer(call, weight);
  layer.CheckShapes();
  call.SetShape("hidden", WithLastSize(Activation(call).shape, layer.rank));
  call.SetShape("lora_a_grad", call["lora_a"].shape);
  call.SetShape("lora_b_grad", call["lora_b"].shape);
}

void InferAdapterDtypes(Call& call, const WeightSteps& weight) {
  call.SetDtype("hidden", Layer(call, weight).CheckDtypes(Activation(call)));
  call.SetDtype("lora_a_grad", call["lora_a"].dtype);
  call.SetDtype("lora_b_grad", call["lora_b"].dtype);
}

void RunAdapted(const Call& call, const WeightSteps& weight) {
  Layers layers;
  Layer& layer = layers.emplace_back(call, weight);
  layer.CheckShapes();
  const Arg& out_grad = call["out_grad"];
  if (!out_grad) return Project(call, layers, {&call["out"]});
  if (out_grad.numel() == 0) return call.ZeroOutputs();
  const Dtype dtype = weight.gemm_dtype(call, Activation(call));
  ProjectGrad(call, layers, dtype, out_grad.rows(), {&out_grad},
              [&] { return ReadAs(call, call["x"], dtype, layer.stored.k); });
}

}  // namespace paddle_ext::layers
