// A Device whose memory comes from Paddle's allocator.
#pragma once

#include "op/op.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/allocator.h"

namespace paddle_ext {

class PaddleDevice : public Device, protected phi::Allocator {
 public:
  void* Scratch(int64_t bytes) override;
  size_t ScratchCount() const override { return scratch_.size(); }
  void KeepScratch(size_t count) override { scratch_.resize(count); }
  paddle::Tensor NewTensor(const Shape& shape, phi::DataType dtype);

 protected:
  explicit PaddleDevice(const phi::Place& place, CUstream_st* stream = nullptr)
      : place_(place), stream_(stream) {}

  // On a GPU the memory is from the pool of the device's stream, so it may be freed before the
  // kernels that use it have run.
  AllocationPtr Allocate(size_t bytes) final;

  const phi::Place place_;
  CUstream_st* const stream_;

 private:
  std::vector<AllocationPtr> scratch_;
};

class CpuDevice : public PaddleDevice {
 public:
  CpuDevice() : PaddleDevice(phi::CPUPlace()) {}

  const Gpu* gpu() const override { return nullptr; }
  void Submit(const Choice&, const std::function<Status(const Queue&)>&) override {}
  void Fill(void* data, int byte, int64_t bytes) override { memset(data, byte, bytes); }
  void Copy(void* to, const void* from, int64_t bytes) override { memcpy(to, from, bytes); }
};

}  // namespace paddle_ext
