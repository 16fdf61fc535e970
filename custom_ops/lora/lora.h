// The work of a LoRA adapter, besides the main GEMMs. With the adapters A[K, r] and B[r, N]:
//
//   forward:    h = T(x @ A)        out = T(x @ W + h @ B + bias)
//   backward:   dh = T(dy @ B^T)    dx = T(dy @ W^T + dh @ A^T)    dB = h^T @ dy    dA = x^T @ dh
//
// T is the dtype of the main GEMMs. An adapter is multiplied by its scale and rounded to T as it is
// read. The rank is padded with zeros to a multiple of 16, so that h @ B and dh @ A^T are whole
// steps of a tensor-core GEMM. What is left is one Pass (pass.h) over x, one over dy, and one more
// over x. Dropout masks x in both of its passes, and the term dh @ A^T.
//
// Among experts, each group of x's rows has adapters of its own, which lie in stacks.
#pragma once

#include "common/elementwise.h"
#include "common/gemm.h"
#include "common/groups.h"

namespace paddle_ext::lora {

inline constexpr int kRankStep = 16;
inline constexpr int64_t kLongestSide = 1 << 24;  // For our GPU kernels, which count in 32 bits.

// A or B, or the gradient of one, seen as a matrix [width, rank].
struct Adapter {
  void* data;
  Dtype dtype;
  int64_t width, rank;
  int64_t row_stride, rank_stride;
  double scale;
  bool accumulate = false;  // A gradient is added to what it holds.
  int64_t matrix_stride = 0;

  HOST_DEVICE int64_t padded_rank() const { return RoundUp(rank, kRankStep); }

  // What lies from this row and this rank on.
  Adapter From(int64_t row, int64_t column) const {
    Adapter part = *this;
    part.data = data ? Advance(data, IndexOf(row, column), dtype) : nullptr;
    part.width -= row, part.rank -= column;
    return part;
  }

  Adapter OfGroup(int64_t group) const {
    Adapter own = *this;
    own.data = data ? Advance(data, group * matrix_stride, dtype) : nullptr;
    return own;
  }

  // The scaled element, which is zero in the padding.
  template <typename A>
  HOST_DEVICE A Load(int64_t row, int64_t column) const {
    return row < width && column < rank ? Stored<A>(IndexOf(row, column)) * A(scale) : 0;
  }

  // Stores the gradient of an element, given that of the scaled element.
  template <typename A>
  HOST_DEVICE void StoreGrad(int64_t row, int64_t column, A value) const {
    if (row >= width || column >= rank) return;
    const int64_t index = IndexOf(row, column);
    const A held = accumulate ? Stored<A>(index) : 0;
    if (dtype == Dtype::kFloat64) {
      static_cast<double*>(data)[index] = value * scale + held;
    } else {
      StoreAs<float>(dtype, data, index, value * A(scale) + held);
    }
  }

 private:
  HOST_DEVICE int64_t IndexOf(int64_t row, int64_t column) const {
    return row * row_stride + column * rank_stride;
  }

  template <typename A>
  HOST_DEVICE A Stored(int64_t index) const {
    return dtype == Dtype::kFloat64 ? A(static_cast<double*>(data)[index])
                                    : A(LoadAs<float>(dtype, data, index));
  }
};

// out[width, padded rank] = T(adapter), or nothing if `out` is null. `width` includes padding.
struct RoundAdapter {
  Dtype dtype;
  Adapter adapter;
  int64_t width;
  Rows out;

  HOST_DEVICE int64_t count() const { return out ? width * adapter.padded_rank() : 0; }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    const int64_t row = index / adapter.padded_rank(), column = index % adapter.padded_rank();
    *out.At<T>(row, column) = Narrow<T>(adapter.Load<Acc<T>>(row, column));
  }
};

// Two of those in one launch.
struct RoundAdapters {
  Dtype dtype;
  RoundAdapter first, second;

  HOST_DEVICE int64_t count() const { return first.count() + second.count(); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    index < first.count() ? first.Run<T>(index) : second.Run<T>(index - first.count());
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

// Which elements of a dense x dropout keeps. That is a function of the seed and the element's
// index, so the backward makes it again and nothing is stored. The factor 1 / (1 - rate) is in the
// scale of A.
struct Mask {
  static constexpr int kRun = 8;  // The elements that one call of At decides, by 15 bits each.

  const int64_t* seed = nullptr;  // Null for no dropout.
  uint32_t threshold = 0;         // The rate, times 2^15.
  int64_t first_run = 0;          // Where x is a part of a longer one.

  HOST_DEVICE explicit operator bool() const { return seed; }
  Mask From(int64_t element) const { return {seed, threshold, first_run + element / kRun}; }

  struct Run {
    uint32_t signs[4];  // Bit 15 of each half is set where the element is kept.

    HOST_DEVICE bool Keeps(int i) const { return signs[i / 2] >> (i % 2 * 16 + 15) & 1; }

#ifdef __CUDACC__
    // For the 16-bit elements 2 * pair and 2 * pair + 1, all ones where they are kept.
    DEVICE uint32_t PairBits(int pair) const {
      uint32_t bits;
      asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(bits) : "r"(signs[pair]));
      return bits;
    }
#endif
  };

  // The bits are those of Philox4x32-7 under a key of 0, on a counter that starts at the seed.
  // `seed_value` is *seed, which a kernel reads once.
  HOST_DEVICE Run At(uint64_t seed_value, int64_t run) const {
    const uint64_t counter = seed_value + uint64_t(first_run + run) * 0x9e3779b97f4a7c15;
    uint32_t a = counter, b = counter >> 32, c = 0, d = 0;
    UNROLL
    for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t of_a = uint64_t{0xd2511f53} * a, of_c = uint64_t{0xcd9e8d57} * c;
      a = of_c >> 32 ^ b ^ round * 0x9e3779b9, b = of_c;
      c = of_a >> 32 ^ d ^ round * 0xbb67ae85, d = of_a;
    }
    const auto compare = [&](uint32_t bits) { return (bits | 0x80008000) - threshold * 0x10001; };
    return {{compare(a), compare(b), compare(c), compare(d)}};
  }
};

// to = `from` with the elements that the mask drops zeroed; or to += that.
struct Dropout {
  Dtype dtype;
  int64_t size;
  Mask mask;
  const void* from;
  void* to;
  bool accumulate = false;

  HOST_DEVICE int64_t count() const { return CeilDiv(size, Mask::kRun); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    constexpr int kRun = Mask::kRun;
    using Values = Pack<T, kRun>;
    const Mask::Run run = mask.At(*mask.seed, index);
    const auto result = [&](int i, T value, T before) {
      if (!run.Keeps(i)) return before;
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

// out[m, width] = T(left[m, rank] @ right[width, rank]^T) under the mask; or out += that.
struct MaskedUpdate {
  Dtype dtype;
  int64_t m, width, rank;
  Rows left, right;
  Mask mask;
  void* out;
  bool accumulate;
  TokenGroups groups;  // Each has its own `right`.

  // Whether the GPU has a kernel for it. Otherwise it is a GEMM and a Dropout.
  bool IsFusable() const {
    return SizeOf(dtype) == 2 && width % 8 == 0 && Max(m, width) <= kLongestSide;
  }
};

inline const KernelName kMaskedUpdateKernel{"adapter, masked update"};

inline Choice Choose(const MaskedUpdate&, const Gpu&) { return {kMaskedUpdateKernel}; }
Status Launch(const MaskedUpdate& update, const Queue& queue);

}  // namespace paddle_ext::lora
