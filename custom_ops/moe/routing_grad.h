// The gradients of the routing (routing.h), as elementwise jobs. Each sum runs in one thread, and
// so in a fixed order. The gradient of a dispatch's x is a MoeCombine without weights.
#pragma once

#include "common/elementwise.h"
#include "moe/routing.h"

namespace paddle_ext::moe {

// With g the gradient of a token's weights w, and p its probabilities:
//
//   logits_grad[e] = (w[j] * g[j] if e is its j-th choice) - p[e] * the sum over j of w[j] * g[j]
//
// Normalized weights are a softmax over the chosen experts alone, so p is then w, or else 0.
struct LogitsGrad : MoeDispatch {
  const float* weights_grad;
  float* logits_grad;

  HOST_DEVICE int64_t count() const { return tokens; }

  template <typename>
  HOST_DEVICE void Run(int64_t token) const {
    const float *own = logits + token * experts, *w = weights + token * top_k;
    const float* g = weights_grad + token * top_k;
    float *grad = logits_grad + token * experts, along = 0, top = -INFINITY, total = 0;
    for (int j = 0; j < top_k; ++j) along += w[j] * g[j];
    for (int e = 0; e < experts; ++e) top = fmaxf(top, own[e]);
    for (int e = 0; e < experts; ++e) total += expf(own[e] - top);
    for (int e = 0; e < experts; ++e) grad[e] = normalize ? 0 : -along * expf(own[e] - top) / total;
    for (int j = 0; j < top_k; ++j)
      grad[ExpertOfRow(rows[token * top_k + j])] = w[j] * (g[j] - along);
  }

 private:
  HOST_DEVICE int ExpertOfRow(int row) const {
    int low = 0;
    for (int high = experts - 1; low < high;) {
      const int middle = (low + high) / 2;
      prefix_sum[middle] > row ? high = middle : low = middle + 1;
    }
    return low;
  }
};

// weights_grad[slot] = out_grad[its token] . sorted[its row], in parts of kPart columns.
struct CombineDots : MoeCombine {
  static constexpr int kPart = 64;

  const void* out_grad;
  float* parts;  // [slots, part_count()]

  HOST_DEVICE int64_t part_count() const { return CeilDiv(width, kPart); }
  HOST_DEVICE int64_t count() const { return tokens * top_k * part_count(); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    const int64_t slot = index / part_count(), first = index % part_count() * kPart,
                  row = rows[slot];
    const bool inside = row >= 0 && row < sorted_rows;
    float sum = inside ? 0 : NAN;
    for (int64_t i = first; inside && i < Min(first + kPart, width); ++i) {
      sum += Widen(static_cast<const T*>(out_grad)[slot / top_k * width + i]) *
             Widen(static_cast<const T*>(sorted)[row * width + i]);
    }
    parts[index] = sum;
  }
};

// sums[slot] = the sum of the parts in that slot's row, or without `rows` in row `slot`.
struct SumParts {
  Dtype dtype;
  int64_t slots, part_count;
  const int32_t* rows;
  const float* parts;
  float* sums;

  HOST_DEVICE int64_t count() const { return slots; }

  template <typename>
  HOST_DEVICE void Run(int64_t slot) const {
    const float* own = parts + (rows ? rows[slot] : slot) * part_count;
    float sum = 0;
    for (int64_t i = 0; i < part_count; ++i) sum += own[i];
    sums[slot] = sum;
  }
};

// Notes the first and the last slot that reads each row. A dispatch gives a row one slot, but a
// caller's own `rows` may give it several or none. `spans` starts as zeros.
struct FindReaders : MoeCombine {
  struct Span {
    int before_end, end;  // The first slot counts back from the last of all, so both are maxima.
  };
  Span* spans;

  HOST_DEVICE int64_t count() const { return tokens * top_k; }

  template <typename>
  HOST_DEVICE void Run(int64_t slot) const {
    if (rows[slot] < 0 || rows[slot] >= sorted_rows) return;
    Raise(spans[rows[slot]].before_end, count() - slot), Raise(spans[rows[slot]].end, slot + 1);
  }

 private:
  static HOST_DEVICE void Raise(int& held, int value) {
#ifdef __CUDA_ARCH__
    atomicMax(&held, value);
#else
    for (int seen = 0;
         seen < value && !__atomic_compare_exchange_n(&held, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED);) {
    }
#endif
  }
};

// sorted_grad[row] = the sum of weights[slot] * out_grad[its token] over the slots that read it.
struct SortedGrad : FindReaders {
  static constexpr int kRun = 8;

  const void* out_grad;
  void* sorted_grad;

  HOST_DEVICE int64_t count() const { return sorted_rows * CeilDiv(width, kRun); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    const int64_t row = index / CeilDiv(width, kRun), first = index % CeilDiv(width, kRun) * kRun;
    Acc<T> sums[kRun] = {};
    for (int64_t slot = tokens * top_k - spans[row].before_end; slot < spans[row].end; ++slot) {
      if (rows[slot] != row) continue;
      const T* from = static_cast<const T*>(out_grad) + slot / top_k * width + first;
      UNROLL
      for (int i = 0; i < kRun; ++i)
        sums[i] += first + i < width ? weights[slot] * Widen(from[i]) : 0;
    }
    UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (first + i < width)
        static_cast<T*>(sorted_grad)[row * width + first + i] = Narrow<T>(sums[i]);
    }
  }
};

}  // namespace paddle_ext::moe
