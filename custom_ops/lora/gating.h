// The step between a gated MLP's GEMMs, on matrices [m, width]:
//
//   forward:    act = T(f(gate) * up)
//   backward:   gate_grad = T(act_grad * up * f'(gate))      up_grad = T(act_grad * f(gate))
//
// The backward also makes act again. It may write gate_grad over gate, up_grad over up, and act
// over act_grad. A Pass (pass.h) can do all this as it reads; otherwise it is an elementwise job.
//
// Among experts, each row of act is also multiplied by its routing weight, and so is act_grad. That
// weight's gradient is the sum along the row of act_grad * f(gate) * up, so no result is kept for
// it.
#pragma once

#include "common/activation.h"
#include "common/elementwise.h"

namespace paddle_ext::lora {

struct Gating {
  Dtype dtype;
  bool is_gelu;
  int64_t m, width;
  Rows gate, up;
  Rows act;                           // Or null.
  Rows act_grad, gate_grad, up_grad;  // Null in the forward.
  const float* row_weights = nullptr;
  float* weight_grad_parts = nullptr;  // [m, width / kPart]: that sum, in parts. Or null.

  static constexpr int kPart = 64;

  HOST_DEVICE bool IsAligned() const {
    return width % 8 == 0 && gate.IsAligned() && up.IsAligned() && act.IsAligned() &&
           act_grad.IsAligned() && gate_grad.IsAligned() && up_grad.IsAligned();
  }

  HOST_DEVICE int64_t count() const { return IsAligned() ? m * width / 8 : m * width; }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    IsAligned() ? Run<T, 8>(index) : Run<T, 1>(index);
  }

 private:
  template <typename T, int N>
  HOST_DEVICE void Run(int64_t index) const {
    using Values = Pack<T, N>;
    const int64_t row = index / (width / N), column = index * N - row * width;
    const Activation<Acc<T>> activation(is_gelu);
    const float weight = row_weights ? row_weights[row] : 1;
    Values gates = Values::At(gate, row, column), ups = Values::At(up, row, column), acts;
    if (act_grad) {
      acts = Values::At(act_grad, row, column);
      UNROLL
      for (int i = 0; i < N; ++i) {
        const auto grads =
            activation.Backward(Widen(gates.at[i]), Widen(ups.at[i]), weight * Widen(acts.at[i]));
        gates.at[i] = Narrow<T>(grads.gate), ups.at[i] = Narrow<T>(grads.up);
        acts.at[i] = Narrow<T>(weight * grads.act);
      }
      Values::At(gate_grad, row, column) = gates, Values::At(up_grad, row, column) = ups;
    } else {
      UNROLL
      for (int i = 0; i < N; ++i) {
        acts.at[i] = Narrow<T>(weight * activation(Widen(gates.at[i]), Widen(ups.at[i])));
      }
    }
    if (act) Values::At(act, row, column) = acts;
  }
};

// Writes a gating's weight_grad_parts. It must run before that gating overwrites its inputs.
struct WeightGradParts : Gating {
  HOST_DEVICE int64_t count() const { return weight_grad_parts ? m * width / kPart : 0; }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    using Values = Pack<T, 8>;
    const int64_t row = index / (width / kPart), first = index * kPart - row * width;
    const Activation<Acc<T>> activation(is_gelu);
    Acc<T> sum = 0;
    for (int64_t column = first; column < first + kPart; column += 8) {
      const Values gates = Values::At(gate, row, column), ups = Values::At(up, row, column);
      const Values grads = Values::At(act_grad, row, column);
      UNROLL
      for (int i = 0; i < 8; ++i) {
        sum += Widen(grads.at[i]) * activation(Widen(gates.at[i]), Widen(ups.at[i]));
      }
    }
    weight_grad_parts[index] = sum;
  }
};

}  // namespace paddle_ext::lora
