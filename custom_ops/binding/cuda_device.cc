#include "binding/cuda_device.h"

#include <atomic>

#include "binding/checks.h"

#ifdef PADDLE_EXT_CUDA
#include <cuda_runtime_api.h>

#include "paddle/phi/api/include/api.h"
#endif

namespace paddle_ext {

static std::atomic<int> arch_limit{0};

void LimitArch(int arch) { arch_limit = arch; }

#ifdef PADDLE_EXT_CUDA
namespace {

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

class CudaDevice : public Device {
 public:
  explicit CudaDevice(const phi::Place& place)
      : place_(place), gpu_(DescribeGpu(place.GetDeviceId())) {
    Check(cudaGetDevice(&previous_device_));
    Check(cudaSetDevice(place.GetDeviceId()));
  }

  ~CudaDevice() override {
    if (previous_device_ != place_.GetDeviceId()) cudaSetDevice(previous_device_);
  }

  const Gpu* gpu() const override { return &gpu_; }

  void Submit(const Choice& choice, const std::function<Status(const Queue&)>& launch) override {
    paddle::Tensor& workspace = Scratch(choice.workspace_bytes);
    const Status status = launch({gpu_, workspace.stream(), workspace.data()});
    if (status.error) throw std::runtime_error(std::string(choice.kernel) + ": " + status.error);
  }

  void Zero(void* data, int64_t bytes) override {
    if (bytes > 0) Check(cudaMemsetAsync(data, 0, bytes, Scratch(0).stream()));
  }

  void Copy(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, Scratch(0).stream()));
  }

  void Align(Arg& arg) {
    if (reinterpret_cast<uintptr_t>(arg.data) % kVectorBytes == 0) return;
    void* copy = Scratch(arg.bytes()).data();
    Copy(copy, arg.data, arg.bytes());
    arg.data = copy;
  }

 private:
  // Paddle's allocator is ordered by stream, so the memory may go back before the kernel has run.
  // A tensor is also the public way to Paddle's current stream.
  paddle::Tensor& Scratch(int64_t bytes) {
    return scratch_.emplace_back(
        paddle::experimental::empty({Max(bytes, 1)}, phi::DataType::UINT8, place_));
  }

  phi::Place place_;
  Gpu gpu_;
  int previous_device_;
  std::vector<paddle::Tensor> scratch_;
};

}  // namespace

Gpu DescribeGpu(int device) {
  const auto read = [&](cudaDeviceAttr attribute) {
    int value;
    Check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
  };
  const int arch =
      10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor);
  if (arch < 80) Refuse("the GPU is sm_", arch, "; it must be sm_80 or newer");
  const int limit = arch_limit;
  return {limit ? std::min(arch, limit) : arch, read(cudaDevAttrMultiProcessorCount),
          read(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

std::unique_ptr<Device> OpenCudaDevice(const phi::Place& place, std::vector<Arg>& inputs) {
  auto device = std::make_unique<CudaDevice>(place);
  for (Arg& input : inputs) device->Align(input);
  return device;
}

#else

[[noreturn]] static void RefuseGpu() {
  Refuse("a GPU was asked for, and the library was built for the CPU alone; it must be built ",
         "where the GPU is visible, or with PADDLE_EXT_ARCHS set");
}

Gpu DescribeGpu(int) { RefuseGpu(); }
std::unique_ptr<Device> OpenCudaDevice(const phi::Place&, std::vector<Arg>&) { RefuseGpu(); }

#endif

}  // namespace paddle_ext
