// One way to launch a kernel, with Hopper's launch attributes where the GPU has them.
#pragma once

#include <cuda_runtime.h>

#include "common/gpu.h"

namespace paddle_ext {

inline Status ToStatus(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Leave nothing behind for the next op to find.
  if (error == cudaErrorNoKernelImageForDevice) {
    return {"the library holds no code for this GPU; add it to PADDLE_EXT_ARCHS, or unset that"};
  }
  return {cudaGetErrorString(error)};
}

enum class Start {
  kInOrder,
  kEarly,  // Programmatic dependent launch: the kernel must call WaitForPreviousKernel().
  // Such thread blocks crowd onto the SMs that become free first, which suits only short kernels.
  kTogether,  // Cooperative launch: all blocks are resident, and may synchronize as a grid.
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  Start start = Start::kInOrder;
};

class LaunchConfig {
 public:
  LaunchConfig(const Grid& grid, const Queue& queue) {
    config_.gridDim = dim3(grid.blocks);
    config_.blockDim = dim3(grid.threads);
    config_.dynamicSmemBytes = grid.shared_bytes;
    config_.stream = queue.stream;
    config_.attrs = attributes_;
    if (grid.cluster > 1) {
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(grid.cluster), 1, 1};
    }
    if (grid.start == Start::kTogether) Add(cudaLaunchAttributeCooperative).cooperative = 1;
    // CUDA graphs can capture a dependent launch from CUDA 12.3 on.
    if (grid.start == Start::kEarly && queue.gpu.arch >= 90 && CUDART_VERSION >= 12030) {
      Add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

template <typename Kernel>
Status AllowSharedMemory(Kernel kernel, const Grid& grid, const Queue& queue) {
  if (grid.shared_bytes == 0) return {};
  // Always the same limit, so that two host threads cannot lower each other's.
  return ToStatus(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       queue.gpu.dynamic_shared_bytes()));
}

template <typename... Params, typename... Args>
Status LaunchKernel(void (*kernel)(Params...), const Grid& grid, const Queue& queue,
                    const Args&... args) {
  if (grid.blocks == 0) return {};
  if (grid.blocks > INT32_MAX) return {"the problem needs more than 2^31 - 1 thread blocks"};
  RETURN_IF_ERROR(AllowSharedMemory(kernel, grid, queue));
  return ToStatus(cudaLaunchKernelEx(LaunchConfig(grid, queue).get(), kernel, args...));
}

template <typename Body>
__global__ void ForEachKernel(int64_t count, Body body) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

// Runs `body(index)` for each index below `count`, with one thread for each.
template <typename Body>
Status LaunchForEach(int64_t count, const Queue& queue, const Body& body) {
  return LaunchKernel(ForEachKernel<Body>, {CeilDiv(count, 256), 256}, queue, count, body);
}

}  // namespace paddle_ext
