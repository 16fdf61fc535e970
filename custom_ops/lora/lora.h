// The work of a LoRA adapter, besides the main GEMMs. With the adapters A[K, r] and B[r, N]:
//
//   forward:    h = T(x @ A)        out = T(x @ W + h @ B + bias)
//   backward:   dh = T(dy @ B^T)    dx = T(dy @ W^T + dh @ A^T)    dB = h^T @ dy    dA = x^T @ dh
//
// T is the dtype of the main GEMMs. An adapter is multiplied by its scale and rounded to T as it is
// read. The rank is padded with zeros to a multiple of 16, so that h @ B and dh @ A^T are whole
// steps of a tensor-core GEMM. What is left is one Pass over x, one over dy, and one more over x.
#pragma once

#include "common/gemm.h"
#include "common/numbers.h"

namespace paddle_ext::lora {

inline constexpr int kRankStep = 16;

// A or B, or the gradient of one, seen as a matrix [width, rank].
struct Adapter {
  void* data;
  Dtype dtype;
  int64_t width, rank;
  bool rank_first;  // It is stored as [rank, width].
  double scale;

  HOST_DEVICE int64_t padded_rank() const { return RoundUp(rank, kRankStep); }

  // The scaled element, which is zero in the padding.
  template <typename A>
  HOST_DEVICE A Load(int64_t row, int64_t column) const {
    if (row >= width || column >= rank) return 0;
    const int64_t index = IndexOf(row, column);
    const A value = dtype == Dtype::kFloat64 ? A(static_cast<double*>(data)[index])
                                             : A(LoadAs<float>(dtype, data, index));
    return value * A(scale);
  }

  // Stores the gradient of an element, given that of the scaled element.
  template <typename A>
  HOST_DEVICE void StoreGrad(int64_t row, int64_t column, A value) const {
    if (row >= width || column >= rank) return;
    if (dtype == Dtype::kFloat64) {
      static_cast<double*>(data)[IndexOf(row, column)] = value * scale;
    } else {
      StoreAs<float>(dtype, data, IndexOf(row, column), value * A(scale));
    }
  }

  HOST_DEVICE int64_t IndexOf(int64_t row, int64_t column) const {
    return rank_first ? column * width + row : row * rank + column;
  }
};

// out[width, padded rank] = T(adapter), or nothing if `out` is null. `width` includes padding.
struct RoundAdapter {
  Dtype dtype;
  Adapter adapter;
  int64_t width;
  void* out;

  HOST_DEVICE int64_t count() const { return out ? width * adapter.padded_rank() : 0; }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    const int64_t rank = adapter.padded_rank();
    static_cast<T*>(out)[index] = Narrow<T>(adapter.Load<Acc<T>>(index / rank, index % rank));
  }
};

// An adapter's gradient, from sums[width, padded rank] in the accumulator type of `dtype`.
struct StoreAdapterGrad {
  Dtype dtype;
  const void* sums;
  Adapter grad;

  HOST_DEVICE int64_t count() const { return grad.width * grad.padded_rank(); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    const int64_t rank = grad.padded_rank();
    grad.StoreGrad(index / rank, index % rank, static_cast<const Acc<T>*>(sums)[index]);
  }
};

// to = from with each element zeroed with probability `rate`; or to += that. The mask is a function
// of the seed and the element's index, so the backward makes it again and nothing is stored. The
// factor 1 / (1 - rate) is in the scale of A.
struct Dropout {
  static constexpr int kRun = 8;  // The elements that one call of Run takes.

  Dtype dtype;
  int64_t size;
  double rate;
  const int64_t* seed;
  const void* from;
  void* to;
  bool accumulate = false;

  HOST_DEVICE int64_t count() const { return CeilDiv(size, kRun); }

  // Output `index` of SplitMix64, which decides four elements by 16 bits each.
  HOST_DEVICE uint64_t RandomBits(uint64_t index) const {
    uint64_t bits = *seed + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    struct alignas(kVectorBytes) Values {
      T at[kRun];
    };
    const uint32_t threshold = rate * 65536;
    const uint64_t bits[] = {RandomBits(2 * index), RandomBits(2 * index + 1)};
    const auto result = [&](int i, T value, T before) {
      if ((bits[i / 4] >> i % 4 * 16 & 0xffff) < threshold) return before;
      return accumulate ? Narrow<T>(Widen(before) + Widen(value)) : value;
    };
    const Values& source = static_cast<const Values*>(from)[index];
    Values& target = static_cast<Values*>(to)[index];
    const bool is_whole = (index + 1) * kRun <= size;
    if (is_whole) {  // Whole vectors move at once.
      const Values values = source;
      Values results = accumulate ? target : Values{};
      UNROLL
      for (int i = 0; i < kRun; ++i) results.at[i] = result(i, values.at[i], results.at[i]);
      target = results;
      return;
    }
    UNROLL
    for (int i = 0; i < kRun - 1; ++i) {
      if (i < size % kRun) target.at[i] = result(i, source.at[i], accumulate ? target.at[i] : T{});
    }
  }
};

// One of the three jobs above, each of which is Run<T>(index) for the indices below count().
template <typename Job>
struct Elementwise {
  Job job;
};

// One read of an activation x[m, width], which gives either or both of
//
//   projected[m, padded rank] = T(x @ T(adapter))      the adapter's gradient = x^T @ cofactor
//
// It also does a RoundAdapter for the main GEMM that follows, which saves a launch.
struct Pass {
  Dtype dtype;
  int64_t m, width;
  const void* x;
  Adapter adapter;
  void* projected;       // Or null.
  const void* cofactor;  // [m, padded rank]
  void* adapter_grad;    // Or null.
  RoundAdapter next{};

  HOST_DEVICE Adapter grad() const {
    Adapter grad = adapter;
    grad.data = adapter_grad;
    return grad;
  }

  // Whether the GPU has a kernel for the whole of it. Otherwise it is made of GEMMs.
  bool IsFusable() const {
    const bool is_fp32 =
        adapter.dtype == Dtype::kFloat32 && (!next.out || next.adapter.dtype == Dtype::kFloat32);
    return SizeOf(dtype) == 2 && is_fp32 && adapter.padded_rank() == kRankStep && m > 0 &&
           width > 0 && width % 8 == 0 && Max(width, next.width) <= 1 << 24;
  }
};

// A block of the Pass kernel takes `rows` rows of kColumns columns.
struct PassPlan {
  static constexpr int kColumns = 512, kStepRows = 16;

  int64_t across, down, rows;
  float* projected_sums;  // [across, m, 16]
  float* grad_sums;       // [down, 16, width] or [down, width, 16], as the adapter lies.

  PassPlan(const Pass& pass, const Gpu& gpu, Arena& arena) : across(CeilDiv(pass.width, kColumns)) {
    // The gradient's partial sums grow with the number of blocks, so each SM gets only one.
    rows = Min(RoundUp(CeilDiv(pass.m, Max(gpu.sm_count / across, 1)), kStepRows), 1 << 30);
    down = CeilDiv(pass.m, rows);
    projected_sums = arena.Take<float>(pass.projected ? across * pass.m * kRankStep : 0);
    grad_sums = arena.Take<float>(pass.adapter_grad ? down * kRankStep * pass.width : 0);
  }
};

inline const KernelName kElementwiseKernel{"adapter, elementwise"},
    kPassKernel{"adapter, one pass"};

template <typename Job>
Choice Choose(const Elementwise<Job>&, const Gpu&) {
  return {kElementwiseKernel};
}

inline Choice Choose(const Pass& pass, const Gpu& gpu) {
  Arena arena;
  [[maybe_unused]] const PassPlan plan(pass, gpu, arena);
  return {kPassKernel, arena.bytes()};
}

template <typename Job>
void RunOnCpu(const Elementwise<Job>& each);
template <typename Job>
Status Launch(const Elementwise<Job>& each, const Queue& queue);

Status Launch(const Pass& pass, const Queue& queue);

}  // namespace paddle_ext::lora
