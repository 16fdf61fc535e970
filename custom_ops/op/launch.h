// Checks a call and launches its kernels. Nothing here knows Paddle's tensors, who allocates the
// outputs, or where the stream comes from, so any kind of caller can share it.
#pragma once

#include "op/op.h"

namespace paddle_ext {

// The address of a tensor that is present and has no elements.
void* EmptyData();

// Checks a call whose inputs have their shapes and dtypes, and gives the outputs theirs.
void Infer(const Op& op, Call& call);

// `call` has its attributes, its device, and its inputs with their data. Once the checks have
// passed, `allocate(index)` is asked for the memory of each output that is not changed in place.
void CheckAndLaunch(const Op& op, Call& call, const std::function<void*(size_t)>& allocate);

// The kernels that `gpu` would be given, in order. The inputs of `call` need no data.
std::vector<Choice> Explain(const Op& op, Call& call, const Gpu& gpu);

}  // namespace paddle_ext
