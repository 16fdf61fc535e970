// The bridge from Paddle's device, stream and allocator to a launcher's Queue.
#pragma once

#include <memory>

#include "binding/op.h"
#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

// Makes `place` the current device for as long as the result lives.
std::unique_ptr<Device> OpenCudaDevice(const phi::Place& place);

Gpu DescribeGpu(int device);

// Refuses a GPU that none of the library's binaries runs on.
void CheckBuiltFor(int arch);

// Sets every byte of a tensor on the current device, in the order of its stream.
void FillOnGpu(paddle::Tensor& tensor, int byte);

}  // namespace paddle_ext
