// Keeps a sum of more than kLongestSum terms accurate within one thread block.
//
// Tensor cores truncate in proportion to what the accumulator holds. So between two runs of terms,
// each sum's leading bits go to memory as bf16, and only the exact remainder stays in its register.
#pragma once

#include "common/vector.cuh"

namespace paddle_ext::linear {

// For the first kThreads threads of each block, each with kCount accumulators.
template <int kThreads, int kCount>
class Carry {
 public:
  DEVICE explicit Carry(BFloat16* memory)
      : own_(memory + blockIdx.x * kThreads * kCount + threadIdx.x * 8) {}

  DEVICE void TakeFrom(float (&sums)[kCount]) {
    AddTo(sums);
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const auto leading = Leading::From([&](int j) { return sums[i + j]; });
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i + j] -= leading[j];
      leading.Store(own_ + i * kThreads);
    }
    is_empty_ = false;
  }

  DEVICE void AddTo(float (&sums)[kCount]) const {
    if (is_empty_) return;
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const auto leading = Leading::Load(own_ + i * kThreads);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i + j] += leading[j];
    }
  }

 private:
  using Leading = Vector<BFloat16, 8>;

  BFloat16* own_;
  bool is_empty_ = true;
};

}  // namespace paddle_ext::linear
