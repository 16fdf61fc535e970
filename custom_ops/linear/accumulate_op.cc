// linear_param_grad_add: the weight and bias gradients, added in place to the accumulators given.
#include "binding/checks.h"
#include "linear/linear.h"

namespace paddle_ext {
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
  const int64_t m = x.Count(0, x.rank() - 1), k = out.shape[0], n = out.shape[1];
  Gemm weight{x.dtype, k, n, m, {x.data, k, true}, {dout.data, n}, out.data, n};
  weight.out_dtype = out.dtype;
  weight.accumulate = call["dweight"].present;
  call.Execute(LinearParamGrad{
      weight,
      {x.dtype, m, n, dout.data, call["dbias_out"].data, out.dtype, call["dbias"].present}});
}

// Paddle's in-place outputs cannot well be optional, so the name says what becomes of each
// gradient: linear_param_add_weight_set_bias adds to dweight and returns a new bias gradient.
// (Paddle 3 takes any name with _grad in it for a gradient op's.)
const bool kRegistered = [] {
  for (const std::string weight : {"set", "add"}) {
    for (const std::string bias : {"no", "set", "add"}) {
      Op op{"linear_param_grad_add",
            {{"x"}, {"dout"}},
            {"dweight_out"},
            {{"multi_precision", AttrType::kBool}},
            {InferShapes, InferDtypes, Run}};
      if (bias != "no") op.outputs.push_back("dbias_out");
      if (weight == "add") op.inputs.push_back({"dweight", false, "dweight_out"});
      if (bias == "add") op.inputs.push_back({"dbias", false, "dbias_out"});
      Register("linear_param_" + weight + "_weight_" + bias + "_bias", op);
    }
  }
  return true;
}();

}  // namespace
}  // namespace paddle_ext
