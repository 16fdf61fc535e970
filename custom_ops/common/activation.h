// The activation of a gated MLP: act = f(gate) * up.
#pragma once

#include <cmath>

#include "common/numbers.h"

namespace paddle_ext {

// value * sigmoid(t)
template <typename A>
HOST_DEVICE A TimesSigmoid(A value, A t) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    // __expf and __fdividef take three times the instructions, for the sake of subnormal results.
    float power, sigmoid;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(t * -float(M_LOG2E)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
    return value * sigmoid;
  }
#endif
  return value / (1 + std::exp(-t));
}

// f(g) = g * sigmoid(linear * g + cubic * g^3). That is SiLU, or GELU's tanh approximation.
template <typename A>
struct Activation {
  A linear, cubic;

  HOST_DEVICE explicit Activation(bool is_gelu)
      : linear(is_gelu ? A(1.5957691216057308) : A(1)),
        cubic(is_gelu ? A(1.5957691216057308 * 0.044715) : A(0)) {}

  HOST_DEVICE A operator()(A gate, A up) const { return gate * Sigmoid(gate) * up; }

  struct Gradients {
    A gate, up, act;  // `act` is the forward's result again.
  };

  HOST_DEVICE Gradients Backward(A gate, A up, A act_grad) const {
    const A sigmoid = Sigmoid(gate), f = gate * sigmoid;
    const A slope = sigmoid + f * (1 - sigmoid) * (3 * cubic * gate * gate + linear);
    return {act_grad * up * slope, act_grad * f, f * up};
  }

 private:
  HOST_DEVICE A Sigmoid(A gate) const {
    return TimesSigmoid<A>(1, gate * (cubic * gate * gate + linear));
  }
};

}  // namespace paddle_ext
