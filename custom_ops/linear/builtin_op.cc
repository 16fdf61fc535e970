// Paddle's built-in linear_v2, and its gradient.
#include "builtin/override.h"
#include "op/checks.h"

namespace paddle_ext::linear {
namespace {

using namespace builtin;

void Adapt(Call& call) { call.attrs.emplace_back("allow_tf32", AllowsTf32()); }

const Kernel kForward{
    "linear_v2", "linear_v2", {"input", "weight", "bias", "transpose_weight", "out"},
    kFloatTypes, {"3.3.1"},   Adapt};
const Kernel kGrad{"linear_v2_grad",
                   "linear_v2_backward",
                   {"input", "weight", "bias", "out_grad", "transpose_weight", "input_grad",
                    "weight_grad", "bias_grad"},
                   kFloatTypes,
                   {"3.3.1"},
                   Adapt,
                   {"bias"}};

const bool kRegistered[] = {RegisterOverride<kForward, In, In, In, bool, Out>(),
                            RegisterOverride<kGrad, In, In, In, In, bool, Out, Out, Out>()};

}  // namespace
}  // namespace paddle_ext::linear
