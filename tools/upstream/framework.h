// The little of Paddle's framework that its kernels' headers use, so that they compile without it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cub/cub.cuh>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "cutlass/arch/arch.h"
#include "cutlass/array.h"
#include "cutlass/numeric_types.h"

#define PADDLE_WITH_CUDA
#define PADDLE_CUDA_BF16
#define HOSTDEVICE __host__ __device__
#define CUDA_ARCH_FP16_SUPPORTED(arch) true
#define CREATE_SHFL_MASK(mask, predicate) mask = __ballot_sync(0xffffffff, predicate)
#define PADDLE_THROW(...) throw std::invalid_argument("Paddle's launcher refuses these arguments")
#define VLOG(level) std::ostringstream()
#define CUDA_KERNEL_LOOP_TYPE(index, count, Index)                                  \
  for (Index index = Index{blockIdx.x} * blockDim.x + threadIdx.x; index < (count); \
       index += Index{gridDim.x} * blockDim.x)

using gpuStream_t = cudaStream_t;

#if CUB_MAJOR_VERSION >= 3
namespace cub {
using Sum = ::cuda::std::plus<>;
}
#endif

namespace phi {

// A view of memory that it does not own.
struct DenseTensor {
  void* address = nullptr;
  std::array<int64_t, 2> shape{};

  void Resize(std::array<int64_t, 2> sizes) { shape = sizes; }
  const auto& dims() const { return shape; }
  void* ptr() const { return address; }
  template <typename T = void>
  T* data() const {
    return static_cast<T*>(address);
  }
  int dtype() const;
};
int SizeOf(int dtype);

// Serves temporaries from the caller's workspace. That is cheaper than Paddle's allocator.
class GPUContext {
 public:
  GPUContext(cudaStream_t stream, void* workspace)
      : stream_(stream), unused_(static_cast<char*>(workspace)) {}

  cudaStream_t stream() const { return stream_; }
  const GPUContext* GetPlace() const { return this; }

  int GetSMCount() const {
    int device, count;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
    return count;
  }

  template <typename T>
  T* Alloc(DenseTensor* tensor) const {
    tensor->address = unused_;
    unused_ += (tensor->shape[0] * tensor->shape[1] * sizeof(T) + 255) & ~255;
    return tensor->data<T>();
  }

 private:
  cudaStream_t stream_;
  mutable char* unused_;
};

using StreamId = uintptr_t;
using Stream = uintptr_t;

namespace memory_utils {
inline std::optional<DenseTensor> Alloc(const GPUContext* context, int64_t bytes, Stream) {
  DenseTensor block{nullptr, {1, bytes}};
  context->Alloc<char>(&block);
  return block;
}
}  // namespace memory_utils

namespace backends::gpu {
template <typename T>
struct CudnnDataType {
  using BatchNormParamType = float;
};

template <typename T>
__device__ T CudaShuffleDownSync(unsigned lanes, T value, int delta) {
  return __shfl_down_sync(lanes, value, delta);
}
}  // namespace backends::gpu

template <typename T>
struct PDDataTypeTraits {
  using DataType = T;
};

// Only the quantizing forward needs this, and we never launch that.
template <typename T>
__device__ T roundWithTiesToEven(T value);

}  // namespace phi
