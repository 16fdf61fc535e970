// What a launcher is given besides its arguments. Needs no CUDA header, so plans build anywhere.
//
// An op's argument struct comes with three overloads:
//   void RunOnCpu(const Args&);
//   Choice Choose(const Args&, const Gpu&);      a pure function
//   Status Launch(const Args&, const Queue&);    neither allocates nor synchronizes
// Tensors are dense, and on the GPU they start on a 16-byte boundary.
#pragma once

#include "common/base.h"

struct CUstream_st;

namespace paddle_ext {

inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;

struct Gpu {
  int arch;  // 80 for sm_80.
  int sm_count;
  int shared_bytes;  // The most that one block may have.

  // What is left beside a kernel's static shared memory.
  int dynamic_shared_bytes() const { return shared_bytes - 5 * 1024; }
};

struct Choice {
  const char* kernel;
  int64_t workspace_bytes = 0;
};

struct Queue {
  Gpu gpu;
  CUstream_st* stream;
  void* workspace;  // Choice::workspace_bytes of uninitialized memory.
};

// Lays arrays out in a workspace. Without one it only measures them.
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
