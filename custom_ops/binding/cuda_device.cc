#include "binding/cuda_device.h"

#include <algorithm>

#include "binding/checks.h"
#include "binding/memory.h"
#include "binding/testing.h"

#ifdef PADDLE_EXT_CUDA
#include <cuda_runtime_api.h>

#include "paddle/phi/api/include/api.h"
#endif

namespace paddle_ext {

#ifdef PADDLE_EXT_CUDA
namespace {

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

int Read(cudaDeviceAttr attribute, int device) {
  int value;
  Check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int ArchOf(int device) {
  return 10 * Read(cudaDevAttrComputeCapabilityMajor, device) +
         Read(cudaDevAttrComputeCapabilityMinor, device);
}

// A tensor is the one way to it whose headers do not need cuDNN's.
cudaStream_t CurrentStream(const phi::Place& place) {
  return paddle::experimental::empty({1}, phi::DataType::UINT8, place).stream();
}

class CudaDevice : public Device {
 public:
  explicit CudaDevice(const phi::Place& place)
      : place_(place), gpu_(DescribeGpu(place.GetDeviceId())), stream_(CurrentStream(place)) {
    CheckBuiltFor(ArchOf(place.GetDeviceId()));
    Check(cudaGetDevice(&previous_device_));
    Check(cudaSetDevice(place.GetDeviceId()));
  }

  ~CudaDevice() override {
    if (previous_device_ != place_.GetDeviceId()) cudaSetDevice(previous_device_);
  }

  const Gpu* gpu() const override { return &gpu_; }
  CUstream_st* stream() const override { return stream_; }

  void Submit(const Choice& choice, const std::function<Status(const Queue&)>& launch) override {
    paddle::Tensor workspace =
        Allocate({Max(choice.workspace_bytes, 1)}, phi::DataType::UINT8, place_, *this);
    const Status status = launch({gpu_, stream_, workspace.data()});
    if (status.error) throw std::runtime_error(std::string(choice.kernel) + ": " + status.error);
  }

  void Fill(void* data, int byte, int64_t bytes) override {
    if (bytes > 0) Check(cudaMemsetAsync(data, byte, bytes, stream_));
  }

  void Copy(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
  }

 private:
  phi::Place place_;
  Gpu gpu_;
  cudaStream_t stream_;
  int previous_device_;
};

}  // namespace

Gpu DescribeGpu(int device) {
  const auto at_most = [](int limit, int value) { return limit ? std::min(value, limit) : value; };
  return {at_most(testing::arch_limit, ArchOf(device)),
          at_most(testing::sm_limit, Read(cudaDevAttrMultiProcessorCount, device)),
          Read(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
}

// A binary runs on its own architecture and on later ones of the same major version.
void CheckBuiltFor(int arch) {
  if (arch < 80) Refuse("the GPU is sm_", arch, "; it must be sm_80 or newer");
  for (const int built : {PADDLE_EXT_ARCHS}) {
    if (built / 10 == arch / 10 && built <= arch) return;
  }
  Refuse("the GPU is sm_", arch, ", and the library was built for ", Shape{PADDLE_EXT_ARCHS},
         "; PADDLE_EXT_ARCHS must include ", arch, ", or be unset");
}

std::unique_ptr<Device> OpenCudaDevice(const phi::Place& place) {
  return std::make_unique<CudaDevice>(place);
}

#else

[[noreturn]] static void RefuseGpu() {
  Refuse("a GPU was asked for, and the library was built for the CPU alone; it must be built ",
         "where the GPU is visible, or with PADDLE_EXT_ARCHS set");
}

Gpu DescribeGpu(int) { RefuseGpu(); }
void CheckBuiltFor(int) { RefuseGpu(); }
std::unique_ptr<Device> OpenCudaDevice(const phi::Place&) { RefuseGpu(); }

#endif

}  // namespace paddle_ext
