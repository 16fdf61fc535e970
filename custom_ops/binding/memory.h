// Tensors for outputs and workspaces, from Paddle's allocator.
#pragma once

#include "binding/op.h"
#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

// On a GPU the memory is from the pool of the device's stream, so it may go back before the kernels
// that use it have run.
paddle::Tensor Allocate(const Shape& shape, phi::DataType dtype, const phi::Place& place,
                        Device& device);

}  // namespace paddle_ext
