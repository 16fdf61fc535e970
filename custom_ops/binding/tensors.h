// From Paddle's tensors to an op's arguments.
#pragma once

#include "op/op.h"
#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

Dtype DtypeNamed(std::string_view name);  // kOther for a name that we do not know.
Dtype FromPaddle(phi::DataType dtype);
phi::DataType ToPaddle(Dtype dtype);

// False for a strided view, and for sparse and distributed tensors.
bool IsDense(const paddle::Tensor& tensor);

// Paddle's CPU predictor passes oneDNN's results on in oneDNN's own layouts, with strides that look
// dense. ToRowMajor makes a row-major copy of such a tensor.
bool HasOneDnnLayout(const paddle::Tensor& tensor);
paddle::Tensor ToRowMajor(const paddle::Tensor& tensor);

// Whether the oneDNN ops that this thread has run were of an NHWC or NDHWC program.
bool ProgramHasChannelsLast();

// Whether no other tensor has this one's memory, and what frees that memory.
bool OwnsItsMemory(const paddle::Tensor& tensor);
void FreeMemory(const paddle::Tensor& tensor);

// Gives `arg` the tensor's shape, dtype and data.
void Describe(const paddle::Tensor& tensor, Arg& arg);

}  // namespace paddle_ext
