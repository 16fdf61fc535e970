// Runs an op as one of Paddle's custom ops, which must find its own device and stream, and allocate
// its own outputs.
#pragma once

#include "op/op.h"
#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

// An absent input is null. `call` is a blank call with its attributes set.
std::vector<paddle::Tensor> RunCustomOp(const Op& op, std::vector<const paddle::Tensor*> inputs,
                                        Call& call);

}  // namespace paddle_ext
