// Small kernels that the CPU and the GPU run from the same code.
//
// A job has a float `dtype`, and calls Run<T>(index) for each index below count(). A family
// instantiates Launch for its jobs in a .cu file (elementwise.cuh).
#pragma once

#include "common/gpu.h"
#include "common/numbers.h"
#include "common/parallel.h"

namespace paddle_ext {

template <typename Job>
struct Elementwise {
  Job job;
};

// A row-major matrix whose rows are `stride` elements apart.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;

  Rows() = default;
  Rows(const void* data, int64_t stride) : data(const_cast<void*>(data)), stride(stride) {}

  HOST_DEVICE explicit operator bool() const { return data; }
  Rows From(int64_t column, Dtype dtype) const {
    return data ? Rows{Advance(data, column, dtype), stride} : Rows{};
  }

  Rows Below(int64_t rows, Dtype dtype) const { return From(rows * stride, dtype); }

  // Whether each row starts on a 16-byte boundary, whatever the dtype.
  HOST_DEVICE bool IsAligned() const {
    return reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0 && stride % 8 == 0;
  }

  template <typename T>
  HOST_DEVICE T* At(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * stride + column;
  }
};

// N adjacent elements, which move together.
template <typename T, int N>
struct alignas(Min(sizeof(T) * N, kVectorBytes)) Pack {
  T at[N];

  static HOST_DEVICE Pack& At(const Rows& rows, int64_t row, int64_t column) {
    return *reinterpret_cast<Pack*>(rows.At<T>(row, column));
  }
};

inline const KernelName kElementwiseKernel{"elementwise"};

template <typename Job>
Choice Choose(const Elementwise<Job>&, const Gpu&) {
  return {kElementwiseKernel};
}

template <typename Job>
void RunOnCpu(const Elementwise<Job>& each) {
  DispatchFloat(each.job.dtype, [&](auto type) {
    ParallelForEach(each.job.count(), 8,
                    [&](int64_t index) { each.job.template Run<decltype(type)>(index); });
  });
}

template <typename Job>
Status Launch(const Elementwise<Job>& each, const Queue& queue);

}  // namespace paddle_ext
