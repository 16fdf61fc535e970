// What a launcher is given besides its arguments. This file includes no CUDA header, so the code
// that chooses kernels also builds, and is tested, on a machine without a GPU.
//
// An op's argument struct comes with three overloads:
//   void RunOnCpu(const Args&);
//   Choice Choose(const Args&, const Gpu&);      a pure function
//   Status Launch(const Args&, const Queue&);    neither allocates nor synchronizes
// Tensors are dense, and on the GPU they start on a 16-byte boundary.
#pragma once

#include <string>
#include <vector>

#include "common/base.h"

struct CUstream_st;

namespace paddle_ext {

inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;

// For each SM and cycle: the bytes of global memory, and the tensor cores' 16-bit multiply-adds
// into fp32.
struct Rates {
  float bytes, fmas;
};

inline constexpr Rates kH100Rates{12.8f, 2048};
inline constexpr float kMmaSyncFmas = 1280;  // All that mma.sync can use of those.

struct Gpu {
  int arch;  // 80 for sm_80.
  int sm_count;
  int shared_bytes;  // The most shared memory that one block may have.
  Rates rates = kH100Rates;

  // What is left beside a kernel's static shared memory.
  constexpr int dynamic_shared_bytes() const { return shared_bytes - 5 * 1024; }

  // How many blocks with this much shared memory fit on one SM. The driver reserves 1 KiB for each.
  constexpr int BlocksPerSm(int bytes) const { return (shared_bytes + 1024) / (bytes + 1024); }
};

// sm_86, sm_89 and sm_120 have the least shared memory of the GPUs that we support.
inline constexpr Gpu kSmallestGpu{86, 1, 99 * 1024};

// What `kernel_for` calls a kernel. Define each as a global, which adds it to All().
class KernelName {
 public:
  explicit KernelName(std::string text) : text_(std::move(text)) { All().push_back(text_); }
  KernelName(const KernelName&) = delete;

  const std::string& text() const { return text_; }
  static std::vector<std::string>& All();

 private:
  std::string text_;
};

// The kernel that a call gets, and the workspace that it needs.
struct Choice {
  const KernelName& kernel;
  int64_t workspace_bytes = 0;
};

// Where a launcher puts its kernels.
struct Queue {
  Gpu gpu;
  CUstream_st* stream;
  void* workspace;  // Choice::workspace_bytes of uninitialized memory.
};

// Lays arrays out in a workspace. Without a workspace, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* workspace = nullptr) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <typename T = char>
  T* Take(int64_t count) {
    T* array = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += RoundUp(count * sizeof(T), 256);
    return array;
  }

  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

}  // namespace paddle_ext
