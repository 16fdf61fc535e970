// A linear layer of any kind within an op's call: float or packed, with or without an adapter.
//
// An op that takes such layers has, behind a prefix for each, the inputs and attributes that
// WithLayer adds. `algo` says what the weight is: "float" for [K, N], "transposed" for a float
// [N, K], or a packed format, whose tensors are `weight` and `packed_1` to `packed_4`. A layer
// whose `algo` is empty is absent. Dropout applies if there is a seed.
#pragma once

#include "lora/lora.h"
#include "op/register.h"
#include "quantized_gemm/linear_steps.h"

namespace paddle_ext::layers {

using quantized_gemm::LowRankUpdate;
using quantized_gemm::Problem;
using quantized_gemm::WeightSizes;
using quantized_gemm::WeightSteps;

extern const WeightSteps kFloatWeight, kTransposedWeight;  // In float_op.cc.

// The packed formats of one source file, whose `steps` read a weight as its `op` has it.
struct Family {
  std::vector<std::string> algos, stack_algos;  // For one matrix, and for a stack of experts.
  std::string algo_attr;
  std::vector<std::string> tensors;  // The names that it has for `weight`, `packed_1` and so on.
  const WeightSteps& steps;
  const Op& op;
  std::string algo_value;  // What `steps` get as that attribute, if it is not the algo itself.
};

// Call this after `op` is registered. Returns true, so that it can initialize a static.
bool AddFamily(Family family);

// `op` with the arguments of one more layer.
Op WithLayer(Op op, const std::string& prefix);

// A layer's inputs that may have a gradient, in the order of their bits in `wanted`.
inline constexpr const char* kTrained[] = {"weight", "bias", "lora_a", "lora_b"};

// x, and then kTrained for each prefix.
std::vector<std::string> TrainedInputs(const std::vector<std::string>& prefixes);

class Layer {
 public:
  // The layer of an op that has only one, under the names that `steps` reads.
  Layer(const Call& call, const WeightSteps& steps);
  // The layer that WithLayer has added. In a stack, the weight's tensors and the adapters have a
  // further first axis, and each group of tokens meets its own matrix.
  Layer(const Call& whole, std::string_view prefix, bool is_stack = false);

  explicit operator bool() const { return steps_; }
  const Arg& operator[](std::string_view name) const { return call_[name]; }
  const WeightSteps& steps() const { return *steps_; }
  bool allows_tf32() const { return call_.attr<bool>("allow_tf32"); }  // Of a float weight.

  Dtype CheckDtypes(const Arg& x) const;  // Returns the dtype of the GEMMs.
  void CheckShapes();                     // Sets the next three, and a stack's number of groups.

  WeightSizes features{}, stored{};  // Without and with padding.
  int64_t rank = 0;                  // Padded, and 0 without an adapter.
  TokenGroups groups;                // The op points a stack's to the counts.

  // Where the wanted gradients go. They are the call's outputs, unless the op changes them.
  struct Grads {
    Arg weight, bias, lora_a, lora_b;
    bool accumulate = false;  // For the adapters' alone.
  } grads;

  // The adapters, or with `is_grad` their gradients, whose data may be null.
  lora::Adapter A(bool is_grad = false) const;
  lora::Adapter B(bool is_grad = false) const;
  lora::Mask MaskFrom(int64_t first_row) const;

  // The GEMM with the weight, on stored sizes. It undoes any act-order.
  void Multiply(Problem problem, LowRankUpdate epilogue) const;
  bool CanGate(const Problem& problem, const LowRankUpdate& epilogue) const {
    return steps_->can_gate(call_, problem, epilogue);
  }

 private:
  double dropout() const { return call_["seed"] ? call_.attr<double>("dropout") : 0; }

  void CheckStackShapes();

  Call call_;
  bool is_stack_ = false;
  const WeightSteps* steps_ = nullptr;
  Arg permutation_;
};

}  // namespace paddle_ext::layers
