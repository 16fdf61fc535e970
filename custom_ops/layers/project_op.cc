// project: up to three linear layers on one x, such as q, k and v (siblings.h).
#include "layers/common_steps.h"

namespace paddle_ext::layers {
namespace {

const std::vector<std::string> kPrefixes = {"a_", "b_", "c_"};
constexpr const char *kOuts[] = {"out_a", "out_b", "out_c"},
                     *kOutGrads[] = {"out_a_grad", "out_b_grad", "out_c_grad"};

// x, or in the gradient op the first out_grad that has come.
const Arg& Activation(const Call& call) {
  for (const char* name : kOutGrads) {
    if (call[name]) return call[name];
  }
  return CheckX(call);
}

void InferShapes(Call& call) {
  Layers layers = LayersOf(call, kPrefixes);
  CheckShapes(layers);
  CheckHasAxis(Activation(call));
  const Shape x = WithLastSize(Activation(call).shape, layers[0].features.k);
  CheckShape(call["x"], x, "the last size is the weight's K");
  CheckKeptShapes(call, x);
  for (size_t i = 0; i < kPrefixes.size(); ++i) {
    const Shape out = WithLastSize(x, i < layers.size() ? layers[i].features.n : 0);
    call.SetShape(kOuts[i], out);
    CheckShape(call[kOutGrads[i]], out, "the shape of its output");
  }
  call.SetShape("hidden", WithLastSize(x, TotalRank(layers)));
  call.SetShape("x_grad", x);
  if (!call["x"]) InferParamGrads(call);
}

void InferDtypes(Call& call) {
  const Arg& x = Activation(call);
  CheckKeptDtypes(call);
  for (Arg& output : call.outputs) output.dtype = x.dtype;
  call.SetDtype("hidden", CheckDtypes(LayersOf(call, kPrefixes), x));
  if (!call["x"]) InferParamGrads(call);
}

void Run(const Call& call) {
  Layers layers = LayersOf(call, kPrefixes);
  CheckShapes(layers);
  std::vector<const Arg*> outs;
  for (const char* name : call["x"] ? kOuts : kOutGrads) outs.push_back(&call[name]);
  if (call["x"]) return Project(call, layers, outs);
  const Arg& hidden = call["hidden"];
  ProjectGrad(call, layers, hidden.dtype, hidden.rows(), outs,
              [&] { return ReadKept(call, hidden.dtype, layers[0].stored.k); });
}

const Op kProject = OnLayers(WithKept({"project",
                                       {},
                                       {"out_a", "out_b", "out_c", "hidden"},
                                       {},
                                       {InferShapes, InferDtypes, Run}}),
                             kPrefixes);

const bool kRegistered = RegisterInOneForm<kProject>(
    TrainedInputs(kPrefixes),
    AllButX(kProject,
            {{"hidden"}, Optional(kOutGrads[0]), Optional(kOutGrads[1]), Optional(kOutGrads[2])}),
    kProject.steps);

}  // namespace
}  // namespace paddle_ext::layers
