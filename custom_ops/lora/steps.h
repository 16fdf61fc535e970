// The steps of a linear layer's op with an adapter (lora.h).
//
// Such an op has the further inputs lora_a, lora_b and seed, the attributes scaling and dropout,
// and h as its second output, `hidden`, which the backward reads. Dropout applies if there is a
// seed.
#pragma once

#include "op/register.h"
#include "quantized_gemm/linear_steps.h"

namespace paddle_ext::lora {

using quantized_gemm::WeightSizes;

// The op `name`, which is `base` with an adapter.
Op WithAdapter(std::string name, Op base, const Steps& steps);

// What the gradients of such an op read: these tensors of its base, and the adapter's.
std::vector<std::string> Saving(std::vector<std::string> base, std::vector<std::string> more = {});

// `features` are the sizes of W without padding.
void InferAdapterShapes(Call& call, WeightSizes features);
void InferAdapterDtypes(Call& call, Dtype gemm_dtype);

// The adapter of one call, on activations that have the main GEMM's dtype and padded sizes.
class Adapters {
 public:
  Adapters(const Call& call, Dtype dtype, int64_t m, WeightSizes sizes);

  // Writes h. Returns the update h @ B.
  LowRank Forward(const void* x) const;

  // Writes the wanted gradients of A and B. If x's is wanted, calls `base_grad(update)`, which must
  // write dy @ W^T + update to `x_grad`. x is read only for A's gradient.
  void Backward(const void* x, const void* dy, void* x_grad,
                const std::function<void(const LowRank&)>& base_grad) const;

 private:
  void* Scratch(int64_t rows, int64_t columns) const;
  void Drop(const void* from, void* to, bool accumulate = false) const;

  const Call& call_;
  const Dtype dtype_;
  const int64_t m_, k_, n_, rank_;
};

// For a packed base. `Weight` is as for LinearSteps.
template <typename Weight>
class PackedSteps : quantized_gemm::LinearSteps<Weight> {
  using Base = quantized_gemm::LinearSteps<Weight>;

  static void InferShapes(Call& call) {
    Base::InferShapes(call);
    InferAdapterShapes(call, Base::CheckFeatures(call));
  }

  static void InferDtypes(Call& call) {
    Base::InferDtypes(call);
    InferAdapterDtypes(call, Base::GemmDtype(call, Weight::CheckDtypes(call).dtype));
  }

  static void RunForward(const Call& call) {
    Weight::Visit(call, [&](auto weight) {
      const Dtype dtype = Base::GemmDtype(call, weight.dtype);
      const void* x = Base::Read(call, call["x"], dtype, weight.sizes().k);
      const Adapters adapters(call, dtype, call["x"].rows(), weight.sizes());
      Base::WriteOut(call, weight, x, adapters.Forward(x));
    });
  }

  static void RunGrad(const Call& call) {
    const Arg &out_grad = call["out_grad"], &x_grad = call["x_grad"];
    if (out_grad.numel() == 0) return call.ZeroOutputs();
    Weight::Visit(call, [&](auto weight) {
      const Dtype dtype = Base::GemmDtype(call, weight.dtype);
      const WeightSizes sizes = weight.sizes();
      const void* x = Base::Read(call, call["x"], dtype, sizes.k);
      const void* dy = Base::Read(call, out_grad, dtype, sizes.n);
      Base::WriteBiasGrad(call, weight, dy);
      const auto backward = [&](void* dx) {
        Adapters(call, dtype, out_grad.rows(), sizes)
            .Backward(x, dy, dx, [&](const LowRank& update) {
              Base::MultiplyGrad(call, weight, dy, dx, update);
            });
      };
      if (!x_grad || x_grad.numel() == 0) return backward(nullptr);
      Base::Write(call, x_grad, dtype, sizes.k, backward);
    });
  }

 public:
  static constexpr Steps kForward{InferShapes, InferDtypes, RunForward};
  static constexpr Steps kGrad{InferShapes, InferDtypes, RunGrad};
};

// Registers kOp, whose packed weight is the tensors `weight`.
template <const Op& kOp, typename Weight>
bool RegisterPacked(const std::vector<std::string>& weight, const char* file = __builtin_FILE()) {
  return RegisterDifferentiable<kOp>({{"x", Saving(weight)},
                                      {"bias", Saving(weight, {"bias"})},
                                      {"lora_a", Saving(weight, {"x"})},
                                      {"lora_b", Saving(weight, {"hidden"})}},
                                     {{"out_grad"}}, PackedSteps<Weight>::kGrad, file);
}

}  // namespace paddle_ext::lora
