// Paddle's built-in weight_only_linear, its gradient, and weight_dequantize.
#include "builtin/override.h"
#include "op/checks.h"

namespace paddle_ext::weight_only {
namespace {

using namespace builtin;

// Paddle 2.6 has no groups.
void Adapt(Call& call) {
  if (!call.has_attr("group_size")) call.attrs.emplace_back("group_size", -1);
}

Names Joined(Names first, const Names& second, const std::string& output) {
  first.insert(first.end(), second.begin(), second.end());
  first.push_back(output);
  return first;
}

Kernel Forward(const Names& attrs, const Names& tested_on) {
  const Names arguments = Joined({"x", "weight", "bias", "weight_scale"}, attrs, "out");
  return {"weight_only_linear", "weight_only_linear", arguments, kHalfTypes, tested_on, Adapt};
}

Kernel Grad(const Names& attrs, const Names& tested_on) {
  return {"weight_only_linear_grad",
          "weight_only_linear_backward",
          Joined({"x", "weight", "bias", "weight_scale", "out_grad"}, attrs, "x_grad"),
          kHalfTypes,
          tested_on,
          Adapt,
          {"x", "bias"}};
}

Kernel Dequantize(const Names& attrs, const Names& tested_on) {
  const Names arguments = Joined({"x", "scale"}, attrs, "out");
  return {"weight_dequantize", "weight_dequantize", arguments, kHalfTypes, tested_on, Adapt};
}

const Names kUngrouped = {"weight_dtype", "arch"},
            kGrouped = {"weight_dtype", "arch", "group_size"};
const Names kPaddle3 = {"3.0.0", "3.2.2", "3.3.1"};

const Kernel kForward2 = Forward(kUngrouped, {"2.6.2"});
const Kernel kForward3 = Forward(kGrouped, kPaddle3);
const Kernel kGrad2 = Grad(kUngrouped, {"2.6.2"});
const Kernel kGrad3 = Grad(kGrouped, kPaddle3);
const Kernel kDequantize2 = Dequantize({"algo", "out_dtype"}, {"2.6.2"});
const Kernel kDequantize30 = Dequantize({"algo", "out_dtype", "group_size"}, {"3.0.0"});
const Kernel kDequantize31 = Dequantize({"algo", "group_size"}, {"3.2.2", "3.3.1"});

const bool kRegistered[] = {
    RegisterOverride<kForward2, In, In, MaybeIn, In, Text, int, Out>(),
    RegisterOverride<kForward3, In, In, MaybeIn, In, Text, int, int, Out>(),
    RegisterOverride<kGrad2, In, In, MaybeIn, In, In, Text, int, Out>(),
    RegisterOverride<kGrad3, In, In, MaybeIn, In, In, Text, int, int, Out>(),
    RegisterOverride<kDequantize2, In, In, Text, phi::DataType, Out>(),
    RegisterOverride<kDequantize30, In, In, Text, phi::DataType, int, Out>(),
    RegisterOverride<kDequantize31, In, In, Text, int, Out>()};

}  // namespace
}  // namespace paddle_ext::weight_only
