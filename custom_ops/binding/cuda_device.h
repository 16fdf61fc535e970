// The bridge from Paddle's device, stream and allocator to a launcher's Queue.
#pragma once

#include <memory>

#include "binding/op.h"
#include "paddle/phi/common/place.h"

namespace paddle_ext {

// Makes `place` the current device for as long as the result lives.
std::unique_ptr<Device> OpenCudaDevice(const phi::Place& place);

Gpu DescribeGpu(int device);

// Refuses a GPU that none of the library's binaries runs on.
void CheckBuiltFor(int arch);

}  // namespace paddle_ext
