#include "binding/cuda_device.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "common/testing.h"
#include "op/checks.h"

#ifdef PADDLE_EXT_CUDA
#include <cuda_runtime_api.h>

// phi::GPUContext::stream(). That class's header needs cuDNN's.
[[gnu::weak]] cudaStream_t GpuContextStream(const phi::DeviceContext* context) asm(
    "_ZNK3phi10GPUContext6streamEv");
#endif

namespace paddle_ext {

#ifdef PADDLE_EXT_CUDA
namespace {

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// CUDA does not report the tensor cores' rate. GeForce cards add into fp32 at half of theirs.
float TensorFmas(const cudaDeviceProp& properties) {
  if (properties.major >= 9 && properties.major <= 10) return 2048 << (properties.major - 9);
  if (properties.major == 8 && properties.minor == 0) return 1024;
  return strstr(properties.name, "GeForce") ? 256 : 512;
}

Gpu QueryGpu(int index) {
  const auto read = [&](cudaDeviceAttr attribute) {
    int value;
    Check(cudaDeviceGetAttribute(&value, attribute, index));
    return value;
  };
  cudaDeviceProp properties;
  Check(cudaGetDeviceProperties(&properties, index));
  const int sm_count = properties.multiProcessorCount;
  const float bytes_each_clock = 2.0f * properties.memoryBusWidth / 8;
  const float clocks = 1.0f * read(cudaDevAttrMemoryClockRate) / read(cudaDevAttrClockRate);
  const float bytes =
      bytes_each_clock * clocks / sm_count;  // A GPU without memory of its own has 0.
  return {10 * properties.major + properties.minor,
          sm_count,
          static_cast<int>(properties.sharedMemPerBlockOptin),
          {bytes > 0 ? bytes : kH100Rates.bytes, TensorFmas(properties)}};
}

// Those queries take milliseconds.
Gpu ReadGpu(int index) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(index);
  return found != known.end() ? found->second : known[index] = QueryGpu(index);
}

// The architecture of the binary that runs on `arch`, or 0 if there is none. A binary runs on its
// own architecture and on later ones of the same major version.
int BinaryFor(int arch) {
  int newest = 0;
  for (const int built : {PADDLE_EXT_ARCHS}) {
    if (built / 10 == arch / 10 && built <= arch) newest = std::max(newest, built);
  }
  return newest;
}

// A plan must suit the binary: one for sm_80 has no fp8 instructions, even on an sm_89 GPU.
Gpu AsPlanned(Gpu gpu) {
  if (const int binary = BinaryFor(gpu.arch)) gpu.arch = binary;
  const auto at_most = [](int limit, int value) { return limit ? std::min(value, limit) : value; };
  const int arch = at_most(testing::arch_limit, gpu.arch);
  // A Hopper that stands in for an older GPU keeps to what mma.sync can do.
  if (gpu.arch == 90 && arch < 90) gpu.rates.fmas = kMmaSyncFmas;
  return {arch, at_most(testing::sm_limit, gpu.sm_count),
          at_most(testing::shared_limit, gpu.shared_bytes), gpu.rates};
}

class CudaDevice : public PaddleDevice {
 public:
  CudaDevice(int index, const Gpu& gpu, cudaStream_t stream)
      : PaddleDevice(phi::GPUPlace(index), stream), gpu_(gpu) {}

  const Gpu* gpu() const override { return &gpu_; }

  void Submit(const Choice& choice, const std::function<Status(const Queue&)>& launch) override {
    const AllocationPtr workspace =
        choice.workspace_bytes > 0 ? Allocate(choice.workspace_bytes) : nullptr;
    const Status status = launch({gpu_, stream_, workspace ? workspace->ptr() : nullptr});
    if (status.error) throw std::runtime_error(choice.kernel.text() + ": " + status.error);
  }

  void Fill(void* data, int byte, int64_t bytes) override {
    if (bytes > 0) Check(cudaMemsetAsync(data, byte, bytes, stream_));
  }

  void Copy(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
  }

  // This waits, as Paddle's own transfer does: a DataLoader may refill a pinned batch once it is
  // freed.
  void Upload(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_));
    Check(cudaStreamSynchronize(stream_));
  }

  void Download(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_));
    Check(cudaStreamSynchronize(stream_));
  }

  bool IsCapturing() const override {
    cudaStreamCaptureStatus status;
    Check(cudaStreamIsCapturing(stream_, &status));
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  Gpu gpu_;
};

}  // namespace

int CurrentGpu() {
  int index;
  Check(cudaGetDevice(&index));
  return index;
}

GpuGuard::GpuGuard(int index) : index_(index), previous_(CurrentGpu()) {
  Check(cudaSetDevice(index));
}

GpuGuard::~GpuGuard() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

// Get the stream from a tensor, because GPUContext's header includes cuDNN's. The result depends on
// the current GPU and not on the tensor, so one that holds nothing will do.
CUstream_st* CurrentStream() { return paddle::Tensor().stream(); }

CUstream_st* StreamOf(const phi::DeviceContext& context) {
  if (!GpuContextStream) Refuse("this Paddle does not say which stream a built-in kernel runs on");
  return GpuContextStream(&context);
}

std::unique_ptr<PaddleDevice> OpenCudaDevice(int index, CUstream_st* stream) {
  const Gpu gpu = ReadGpu(index);
  CheckBuiltFor(gpu.arch);
  return std::make_unique<CudaDevice>(index, AsPlanned(gpu), stream);
}

Gpu DescribeGpu(int index) { return AsPlanned(ReadGpu(index)); }

void CheckBuiltFor(int arch) {
  if (arch < 80) Refuse("the GPU is sm_", arch, "; it must be sm_80 or newer");
  if (BinaryFor(arch)) return;
  Refuse("the GPU is sm_", arch, ", and the library was built for ", Shape{PADDLE_EXT_ARCHS},
         "; PADDLE_EXT_ARCHS must include ", arch, ", or be unset");
}

#else

[[noreturn]] static void RefuseGpu() {
  Refuse("a GPU was asked for, and the library was built for the CPU alone; it must be built ",
         "where the GPU is visible, or with PADDLE_EXT_ARCHS set");
}

int CurrentGpu() { RefuseGpu(); }
GpuGuard::GpuGuard(int) { RefuseGpu(); }
GpuGuard::~GpuGuard() = default;
CUstream_st* CurrentStream() { RefuseGpu(); }
CUstream_st* StreamOf(const phi::DeviceContext&) { RefuseGpu(); }
std::unique_ptr<PaddleDevice> OpenCudaDevice(int, CUstream_st*) { RefuseGpu(); }
Gpu DescribeGpu(int) { RefuseGpu(); }
void CheckBuiltFor(int) { RefuseGpu(); }

#endif

}  // namespace paddle_ext
