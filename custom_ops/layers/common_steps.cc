#include "layers/common_steps.h"

#include "layer_norm/layer_norm.h"

namespace paddle_ext::layers {

Op OnLayers(Op op, const std::vector<std::string>& prefixes) {
  op.inputs.insert(op.inputs.begin(), Optional("x"));
  for (const std::string& prefix : prefixes) op = WithLayer(std::move(op), prefix);
  return op;
}

Op WithKept(Op op) {
  op.inputs.insert(op.inputs.end(), {Optional("kept"), Optional("norm_scale")});
  op.attrs.push_back({"norm_epsilon", AttrType::kDouble});
  return op;
}

std::vector<Input> AllButX(const Op& op, const std::vector<Input>& more) {
  std::vector<Input> inputs(op.inputs.begin() + 1, op.inputs.end());
  inputs.insert(inputs.end(), more.begin(), more.end());
  return inputs;
}

Layers LayersOf(const Call& call, const std::vector<std::string>& prefixes) {
  Layers layers;
  layers.reserve(prefixes.size());
  for (const std::string& prefix : prefixes) {
    if (layers.emplace_back(call, prefix)) continue;
    layers.pop_back();
    if (layers.empty()) Refuse(prefix, "algo is ''; it must name the weight's format");
    break;
  }
  return layers;
}

const Arg& CheckX(const Call& call) {
  if (!call["x"]) Refuse("x is None; it must be a tensor with at least one axis");
  return call["x"];
}

void CheckKeptShapes(const Call& call, const Shape& x) {
  CheckShape(call["kept"], x, "the shape of x");
  CheckShape(call["norm_scale"], {x.back()}, "x's last size");
}

void CheckKeptDtypes(const Call& call) {
  const Arg& kept = call["kept"];
  CheckDtype(kept, kFloatTypes);
  if (kept) CheckDtype(call["norm_scale"], {kept.dtype, AccumulatorOf(kept.dtype)});
}

void InferParamGrads(Call& call) {
  constexpr std::string_view kSuffix = "_grad";
  for (size_t i = 1; i < call.outputs.size(); ++i) {
    Arg& grad = call.outputs[i];
    if (!grad) continue;
    const Arg& of = call[grad.name.substr(0, grad.name.size() - kSuffix.size())];
    grad.shape = of.shape, grad.dtype = of.dtype;
  }
}

const void* ReadKept(const Call& call, Dtype dtype, int64_t width) {
  Arg x = call["kept"];
  if (!x) Refuse("kept is None; it must be a tensor, as a gradient reads x");
  if (const double epsilon = call.attr<double>("norm_epsilon"); epsilon >= 0 && x.numel() > 0) {
    const Arg& scale = call["norm_scale"];
    layer_norm::LayerNorm norm{{x.dtype, scale ? scale.dtype : x.dtype, x.rows(), x.shape.back(),
                                epsilon, layer_norm::NormVariant::kAuto}};
    norm.x = x.data, norm.scale = scale.data;
    x.data = norm.out = call.Scratch(x.numel(), x.dtype);
    norm.variance = call.Scratch(x.rows(), AccumulatorOf(x.dtype));
    call.Execute(norm);
  }
  return ReadAs(call, x, dtype, width);
}

bool IsGelu(const Call& call) { return CheckOption(call, "activation", {"silu", "gelu_tanh"}); }

}  // namespace paddle_ext::layers
