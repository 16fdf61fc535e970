// Runs an op on Paddle's tensors: check, allocate, launch.
#pragma once

#include "binding/op.h"
#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

Dtype FromPaddle(phi::DataType dtype);
phi::DataType ToPaddle(Dtype dtype);

// The op's inputs and outputs by name, all present, with no shape or dtype yet.
Call BlankCall(const Op& op);

// False for a strided view, and for sparse and distributed tensors.
bool IsDense(const paddle::Tensor& tensor);

// Checks a call whose inputs have their shapes and dtypes, and gives the outputs theirs.
void Infer(const Op& op, Call& call);

// An absent input is null. `call` is a blank call with its attributes set.
std::vector<paddle::Tensor> Run(const Op& op, const std::vector<const paddle::Tensor*>& inputs,
                                Call& call);

// The kernels that `gpu` would be given, in order. `call` has its inputs' shapes and dtypes, and no
// data.
std::vector<Choice> Explain(const Op& op, Call& call, const Gpu& gpu);

}  // namespace paddle_ext
