// Epilogues: what turns a GEMM's fp32 sums into its results. The fused kernels, the stream-K
// reduction and the CPU all run this same code.
//
// An epilogue makes each result from kSums sums. The GEMM's width is cut into kSums equal sections,
// and result j takes sum j of each, so `out` has width / kSums columns. An epilogue has:
//
//   kSums                          1 or 2
//   At<T>(matrix, column, width)   loads what one column of results needs, such as its bias, and
//                                  returns a function from that column's sums to a result. The
//                                  caller rounds the result to T.
#pragma once

#include "common/activation.h"
#include "common/gemm.h"

namespace paddle_ext::quantized_gemm {

// result = sum + bias
struct AddBias {
  static constexpr int kSums = 1;
  const void* bias = nullptr;  // [matrices, width], or null.

  struct Column {
    float bias;
    HOST_DEVICE float operator()(const float (&sums)[1]) const { return sums[0] + bias; }
  };

  template <typename T>
  HOST_DEVICE Column At(int64_t matrix, int64_t column, int64_t width) const {
    return {bias ? Widen(static_cast<const T*>(bias)[matrix * width + column]) : 0};
  }
};

// result = sum + left @ right^T + bias: a linear layer, and a LoRA adapter's update if it has one.
// The update is a GEMM itself, so each mainloop adds it to the sums in its own way. A stack has a
// `right` for each matrix.
//
// With `onto_out`, the rounded result then meets what `out` holds. In a backward that is the
// gradient from the layer's siblings, and the two are added. In a forward it is a gated MLP's gate,
// and the result is its `up`. Mainloop::kDequantize has only the first.
struct LowRankUpdate : AddBias {
  LowRank update{};
  bool onto_out = false, is_gelu = false;

  HOST_DEVICE float Onto(bool backward, float held, float result) const {
    return backward ? held + result : Activation<float>(is_gelu)(held, result);
  }
};

template <typename Epilogue>
inline constexpr bool kHasUpdate = std::is_base_of_v<LowRankUpdate, Epilogue>;

// result = silu(gate) * up, where the gates are the first half of the width. Both get their bias
// and are rounded to T first, as they would be if SwiGLU ran as an op of its own.
struct SwiGlu {
  static constexpr int kSums = 2;
  AddBias linear;

  template <typename T>
  struct Column {
    AddBias::Column gate_column, up_column;

    HOST_DEVICE float operator()(const float (&sums)[2]) const {
      const float gate = Widen(Narrow<T>(gate_column({sums[0]})));
      const float up = Widen(Narrow<T>(up_column({sums[1]})));
      return TimesSigmoid(gate, gate) * up;
    }
  };

  template <typename T>
  HOST_DEVICE Column<T> At(int64_t matrix, int64_t column, int64_t width) const {
    return {linear.At<T>(matrix, column, width), linear.At<T>(matrix, width / 2 + column, width)};
  }
};

}  // namespace paddle_ext::quantized_gemm
