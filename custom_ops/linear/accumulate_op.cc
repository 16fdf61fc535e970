// linear_param_grad_add: the weight and bias gradients, added in place to the accumulators given.
#include "linear/linear.h"
#include "op/checks.h"
#include "op/register.h"

namespace paddle_ext::linear {
namespace {

void InferShapes(Call& call) {
  const Arg &x = call["x"], &dout = call["dout"];
  CheckHasAxis(x);
  CheckHasAxis(dout);
  const int64_t k = x.shape.back(), n = dout.shape.back();
  CheckShape(dout, WithLastSize(x.shape, n), "the leading sizes of x");
  CheckShape(call["dweight"], {k, n}, "[K, N]");
  CheckShape(call["dbias"], {n}, "[N]");
  call.SetShape("dweight_out", {k, n});
  call.SetShape("dbias_out", {n});
}

void InferDtypes(Call& call) {
  const Arg& x = call["x"];
  CheckDtype(x, kFloatTypes);
  CheckSameDtype(call["dout"], x);
  const Dtype dtype = call.attr<bool>("multi_precision") ? AccumulatorOf(x.dtype) : x.dtype;
  for (const char* name : {"dweight", "dbias"}) {
    if (!call[name] || call[name].dtype == dtype) continue;
    Refuse(name, " has dtype ", call[name].dtype, "; it must be ", dtype, " for ", x.dtype,
           " x with multi_precision ", call.attr<bool>("multi_precision") ? "on" : "off");
  }
  for (Arg& output : call.outputs) output.dtype = dtype;
}

void Run(const Call& call) {
  const Arg &x = call["x"], &dout = call["dout"], &out = call["dweight_out"];
  const int64_t m = x.rows(), k = out.shape[0], n = out.shape[1];
  Gemm weight{x.dtype, k, n, m, {x.data, k, true}, {dout.data, n}, out.data, n};
  weight.out_dtype = out.dtype;
  weight.accumulate = call["dweight"].present;
  call.Execute(LinearParamGrad{
      weight,
      {x.dtype, m, n, dout.data, call["dbias_out"].data, out.dtype, call["dbias"].present}});
}

enum Result { kNone, kSet, kAdd };

Op MakeOp(Result weight, Result bias) {
  Op op{"linear_param_grad_add",
        {{"x"}, {"dout"}},
        {"dweight_out"},
        {{"multi_precision", AttrType::kBool}},
        {InferShapes, InferDtypes, Run}};
  if (bias != kNone) op.outputs.push_back("dbias_out");
  if (weight == kAdd) op.inputs.push_back({"dweight", false, "dweight_out"});
  if (bias == kAdd) op.inputs.push_back({"dbias", false, "dbias_out"});
  return op;
}

const Op kSetNone = MakeOp(kSet, kNone), kSetSet = MakeOp(kSet, kSet), kSetAdd = MakeOp(kSet, kAdd),
         kAddNone = MakeOp(kAdd, kNone), kAddSet = MakeOp(kAdd, kSet), kAddAdd = MakeOp(kAdd, kAdd);

// Paddle's in-place outputs cannot be optional, so the registered name says what becomes of each
// gradient. It leaves out "_grad", because Paddle 3 takes any such name for a gradient op's.
const bool kRegistered[] = {Register<kSetNone>("linear_param_set_weight_no_bias"),
                            Register<kSetSet>("linear_param_set_weight_set_bias"),
                            Register<kSetAdd>("linear_param_set_weight_add_bias"),
                            Register<kAddNone>("linear_param_add_weight_no_bias"),
                            Register<kAddSet>("linear_param_add_weight_set_bias"),
                            Register<kAddAdd>("linear_param_add_weight_add_bias")};

}  // namespace
}  // namespace paddle_ext::linear
