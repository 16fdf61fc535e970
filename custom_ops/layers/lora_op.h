// The op of one linear layer with an adapter (lora/lora.h).
//
// It is the base's op with the further inputs lora_a, lora_b and seed, the attributes scaling and
// dropout, and h as its second output, `hidden`, which the backward reads.
#pragma once

#include "layers/layer.h"

namespace paddle_ext::layers {

// The op `name`, which is `base` with an adapter.
Op WithAdapter(std::string name, Op base, const Steps& steps);

// What the gradients of such an op read: these tensors of its base, and the adapter's.
std::vector<std::string> Saving(std::vector<std::string> base, std::vector<std::string> more = {});

// The adapter's part of each step.
void InferAdapterShapes(Call& call, const WeightSteps& weight);
void InferAdapterDtypes(Call& call, const WeightSteps& weight);
void RunAdapted(const Call& call, const WeightSteps& weight);

// The steps in both directions, from the base's two inference functions and its weight.
template <const Steps& kBase, const WeightSteps& kWeight>
inline constexpr Steps kLoraSteps{
    [](Call& call) { kBase.infer_shapes(call), InferAdapterShapes(call, kWeight); },
    [](Call& call) { kBase.infer_dtypes(call), InferAdapterDtypes(call, kWeight); },
    [](const Call& call) { RunAdapted(call, kWeight); }};

// Registers kOp, whose packed weight is the tensors `weight`.
template <const Op& kOp>
bool RegisterPacked(const std::vector<std::string>& weight, const char* file = __builtin_FILE()) {
  return RegisterDifferentiable<kOp>({{"x", Saving(weight)},
                                      {"bias", Saving(weight, {"bias"})},
                                      {"lora_a", Saving(weight, {"x"})},
                                      {"lora_b", Saving(weight, {"hidden"})}},
                                     {{"out_grad"}}, kOp.steps, file);
}

}  // namespace paddle_ext::layers
