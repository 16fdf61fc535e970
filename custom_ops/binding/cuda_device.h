// The bridge from Paddle's device, stream and allocator to a launcher's Queue.
#pragma once

#include <memory>

#include "binding/op.h"
#include "paddle/phi/common/place.h"

namespace paddle_ext {

// Makes `place` the current device for as long as the result lives. Inputs that do not start on a
// 16-byte boundary are copied and repointed, so that no kernel needs a variant for them.
std::unique_ptr<Device> OpenCudaDevice(const phi::Place& place, std::vector<Arg>& inputs);

Gpu DescribeGpu(int device);

// For tests: plan every launch as for an older architecture. Zero lifts the limit.
void LimitArch(int arch);

}  // namespace paddle_ext
