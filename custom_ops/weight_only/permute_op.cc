// permute_features: x with its first or last axis gathered by a permutation or by its inverse.
#include "common/parallel.h"
#include "op/checks.h"
#include "op/register.h"
#include "weight_only/permute.h"

namespace paddle_ext::weight_only {

void RunOnCpu(const Permute& job) {
  DispatchFloat(job.dtype, [&](auto type) {
    ParallelForEach(job.threads(), Permute::kRows, PermuteRows<decltype(type)>{job});
  });
}

namespace {

const Arg& InputOf(const Call& call) { return call["x"] ? call["x"] : call["out_grad"]; }

int CheckAxis(const Call& call) {
  const int axis = call.attr<int>("axis");
  if (axis != 0 && axis != -1) Refuse("axis is ", axis, "; it must be 0 or -1");
  CheckHasAxis(InputOf(call));
  return axis == 0 ? 0 : InputOf(call).rank() - 1;
}

void InferShapes(Call& call) {
  const Shape& shape = InputOf(call).shape;
  CheckShape(call["permutation"], {shape[CheckAxis(call)]}, "the size of x's axis");
  for (Arg& output : call.outputs) output.shape = shape;
}

void InferDtypes(Call& call) {
  CheckDtype(InputOf(call), kFloatTypes);
  CheckDtype(call["permutation"], {Dtype::kInt32});
  for (Arg& output : call.outputs) output.dtype = InputOf(call).dtype;
}

void Run(const Call& call) {
  const Arg& in = InputOf(call);
  const int axis = CheckAxis(call);
  const bool scatters = call.attr<bool>("inverse") == call["x"].present;
  if (in.numel() == 0) return;
  if (scatters) call.ZeroOutputs();  // Indices that repeat would leave some elements unwritten.
  call.Execute(Permute{
      in.dtype, scatters, in.Count(0, axis), in.shape[axis], in.Count(axis + 1, in.rank()),
      static_cast<const int32_t*>(call["permutation"].data), in.data, call.outputs[0].data});
}

constexpr Steps kSteps{InferShapes, InferDtypes, Run};

const Op kPermute{"permute_features",
                  {{"x"}, {"permutation"}},
                  {"out"},
                  {{"axis", AttrType::kInt}, {"inverse", AttrType::kBool}},
                  kSteps};

const bool kRegistered =
    RegisterDifferentiable<kPermute>({{"x", {"permutation"}}}, {{"out_grad"}}, kSteps);

}  // namespace
}  // namespace paddle_ext::weight_only
