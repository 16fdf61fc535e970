// A language model's head and its loss in one op. For each row of x whose label is not ignored:
//
//   logits = T(x @ W + bias)       loss = log(sum(exp(logits))) - logits[label]
//   logits_grad = T((softmax(logits) - onehot(label)) * the row's weight)
//
// Those rows are listed, and then taken a chunk at a time: a GEMM makes the chunk's logits,
// SoftmaxLoss turns them into their gradient in place, and linear_v2_grad's products follow.
// The loss and its gradient have the accumulator's type.
#pragma once

#include <cmath>

#include "common/elementwise.h"

namespace paddle_ext::loss {

struct Labels {
  const void* data;
  bool is_int64;
  int64_t size, ignore_index;

  HOST_DEVICE int64_t operator[](int64_t row) const {
    return is_int64 ? static_cast<const int64_t*>(data)[row]
                    : static_cast<const int32_t*>(data)[row];
  }
  HOST_DEVICE bool IsIgnored(int64_t row) const { return (*this)[row] == ignore_index; }
};

// rows[labels.size] = the rows that are not ignored, in order, and then -1. *count is their number.
struct ListRows {
  Labels labels;
  int64_t *rows, *count;
};

// What a row's gradient is multiplied by.
struct RowWeights {
  double factor = 1;
  const void* out_grad = nullptr;  // One value, or with `per_row` one for each row; or null.
  bool per_row = false;
  const int64_t* count = nullptr;  // The divisor of a mean; or null.
  bool is_double = false;          // out_grad's type.

  template <typename A>
  HOST_DEVICE A Of(int64_t row) const {
    const int64_t index = per_row ? row : 0;
    const A grad = !out_grad   ? 1
                   : is_double ? static_cast<const double*>(out_grad)[index]
                               : static_cast<const float*>(out_grad)[index];
    return grad * A(factor) / (count ? A(Max(*count, 1)) : 1);
  }
};

// Line i of logits[lines, stride] is for row rows[i] of x. A line whose row is -1 gets a gradient
// of zeros, as do the columns from `classes` on. A label out of range gives NaN.
struct SoftmaxLoss {
  Dtype dtype;
  int64_t lines, classes;
  Rows logits;
  const int64_t* rows;
  Labels labels;
  void* losses;  // One for each row of x; or null.
  bool writes_grad;
  RowWeights weights;
};

// *out = the sum of the losses, over *count if that is given and not 0.
struct SumLosses {
  Dtype dtype;  // float32 or float64.
  int64_t size;
  const void* losses;
  const int64_t* count;
  void* out;
};

// chunk[i] = whole[rows[i]], and zeros for a row of -1; or with `scatters`, the other way.
struct MoveRows {
  Dtype dtype;
  bool scatters;
  int64_t lines, width;
  const int64_t* rows;
  Rows chunk, whole;

  HOST_DEVICE int64_t count() const { return lines * (width % 8 == 0 ? width / 8 : width); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    width % 8 == 0 ? Move<Pack<T, 8>>(8 * index) : Move<Pack<T, 1>>(index);
  }

 private:
  template <typename Values>
  HOST_DEVICE void Move(int64_t index) const {
    const int64_t line = index / width, column = index - line * width, row = rows[line];
    Values& own = Values::At(chunk, line, column);
    if (!scatters) own = row < 0 ? Values{} : Values::At(whole, row, column);
    if (scatters && row >= 0) Values::At(whole, row, column) = own;
  }
};

// to[height, width] = `from` times each row's weight, which may be in place. With labels, the
// ignored rows stay zeros. An index takes kRuns runs, so that few threads are needed to find that
// there is nothing to do, as for a weight of 1.
struct ScaleGrad {
  static constexpr int kRuns = 4;

  Dtype dtype;
  int64_t height, width;
  const void* from;
  void* to;
  RowWeights weights;
  Labels labels{};

  HOST_DEVICE int64_t runs() const { return height * (width % 8 == 0 ? width / 8 : width); }
  HOST_DEVICE int64_t count() const { return CeilDiv(runs(), kRuns); }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    if (from == to && !weights.per_row && weights.Of<Acc<T>>(0) == 1) return;
    for (; index < runs(); index += count()) {
      width % 8 == 0 ? Scale<T, 8>(index) : Scale<T, 1>(index);
    }
  }

 private:
  template <typename T, int N>
  HOST_DEVICE void Scale(int64_t run) const {
    const int64_t row = labels.data ? run * N / width : 0;
    const Acc<T> weight = labels.data && labels.IsIgnored(row) ? 0 : weights.Of<Acc<T>>(row);
    Pack<T, N> values = static_cast<const Pack<T, N>*>(from)[run];
    UNROLL
    for (T& value : values.at) value = Narrow<T>(Widen(value) * weight);
    static_cast<Pack<T, N>*>(to)[run] = values;
  }
};

inline const KernelName kListKernel{"list the labelled rows"}, kSoftmaxKernel{"softmax loss"},
    kSumKernel{"sum of the losses"};

inline Choice Choose(const ListRows&, const Gpu&) { return {kListKernel}; }
inline Choice Choose(const SoftmaxLoss&, const Gpu&) { return {kSoftmaxKernel}; }
inline Choice Choose(const SumLosses&, const Gpu&) { return {kSumKernel}; }

void RunOnCpu(const ListRows& job);
void RunOnCpu(const SoftmaxLoss& job);
void RunOnCpu(const SumLosses& job);

Status Launch(const ListRows& job, const Queue& queue);
Status Launch(const SoftmaxLoss& job, const Queue& queue);
Status Launch(const SumLosses& job, const Queue& queue);

}  // namespace paddle_ext::loss
