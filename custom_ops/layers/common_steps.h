// What the ops on layers of any kind share: project, gated_mlp and linear_cross_entropy.
//
// The first two do not save x for their backward. They save the input `kept`, which is x itself;
// or, if `norm_epsilon` is not negative, the input of the RMS norm that made x, which that norm has
// saved anyway. The backward then makes x again, from `kept` and `norm_scale`.
#pragma once

#include "layers/siblings.h"

namespace paddle_ext::layers {

// `op` with x as its first input, and then a layer for each prefix.
Op OnLayers(Op op, const std::vector<std::string>& prefixes);

// `op` with `kept`, `norm_scale` and `norm_epsilon`.
Op WithKept(Op op);

// The inputs of `op` but x, and these, for its gradient op.
std::vector<Input> AllButX(const Op& op, const std::vector<Input>& more);

// The layers that are present. The first must be.
Layers LayersOf(const Call& call, const std::vector<std::string>& prefixes);

// x, which is declared optional only for its gradient's sake.
const Arg& CheckX(const Call& call);

void CheckKeptShapes(const Call& call, const Shape& x);
void CheckKeptDtypes(const Call& call);

// In a gradient op, gives each parameter's gradient that parameter's shape and dtype.
void InferParamGrads(Call& call);

// x, in a backward.
const void* ReadKept(const Call& call, Dtype dtype, int64_t width);

// Checks the attribute `activation`.
bool IsGelu(const Call& call);

}  // namespace paddle_ext::layers
