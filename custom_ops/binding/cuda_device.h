// The bridge from Paddle's device, stream and allocator to a launcher's Queue. In a library that
// was built without CUDA, everything here refuses.
#pragma once

#include <memory>

#include "binding/device.h"

namespace phi {
class DeviceContext;
}

namespace paddle_ext {

int CurrentGpu();

// Makes a GPU the current one for as long as it lives.
class GpuGuard {
 public:
  explicit GpuGuard(int index);
  GpuGuard(const GpuGuard&) = delete;
  ~GpuGuard();

 private:
  int index_, previous_;
};

// The stream on which Paddle runs the current GPU's ops.
CUstream_st* CurrentStream();

// The stream of a built-in kernel's context, which must be a GPU's.
CUstream_st* StreamOf(const phi::DeviceContext& context);

// GPU `index` must be the current one.
std::unique_ptr<PaddleDevice> OpenCudaDevice(int index, CUstream_st* stream);

// The GPU as the plans see it: with the architecture of the binary that runs on it, and within
// the limits of testing.h.
Gpu DescribeGpu(int index);

// Refuses a GPU that none of the library's binaries runs on.
void CheckBuiltFor(int arch);

}  // namespace paddle_ext
