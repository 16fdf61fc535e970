// gptq_levels: the levels, scales and zero points of gptq.h.
#include "calibration/gptq.h"
#include "common/gemm.h"
#include "op/checks.h"
#include "op/register.h"

namespace paddle_ext::calibration {
namespace {

int CheckBits(const Call& call) { return 8 >> CheckOption(call, "weight_dtype", {"int8", "int4"}); }

Dtype CheckHalf(const Call& call) {
  return CheckOption(call, "half", {"float16", "bfloat16"}) ? Dtype::kBFloat16 : Dtype::kFloat16;
}

void InferShapes(Call& call) {
  const Arg& weight = call["weight"];
  const int size = call.attr<int>("group_size");
  if (size < 1 && size != -1) Refuse("group_size is ", size, "; it must be -1 or positive");
  CheckBits(call), CheckHalf(call);
  CheckRank(weight, 2, "[K, N]");
  const int64_t k = weight.shape[0];
  CheckShape(call["feedback"], {k, k}, "[K, K]");
  for (const char* name : {"importance", "order"}) CheckShape(call[name], {k}, "one for each row");
  call.SetShape("levels", weight.shape);
  for (const char* name : {"scales", "zero_points"}) {
    call.SetShape(name, {size < 0 ? 1 : Scaled(k, 1, size), weight.shape[1]});
  }
}

void InferDtypes(Call& call) {
  for (const char* name : {"weight", "feedback", "importance"})
    CheckDtype(call[name], {Dtype::kFloat32});
  CheckDtype(call["order"], {Dtype::kInt32});
  call.SetDtype("levels", Dtype::kInt8), call.SetDtype("zero_points", Dtype::kInt8);
  call.SetDtype("scales", Dtype::kFloat32);
}

void Run(const Call& call) {
  const auto floats = [&](const char* name) { return static_cast<float*>(call[name].data); };
  const int64_t k = call["weight"].shape[0], n = call["weight"].shape[1];
  const int size = call.attr<int>("group_size");
  call.ZeroOutputs();  // An order that repeats a row leaves another out.
  if (k * n == 0) return;
  const Levels levels{CheckHalf(call),
                      CheckBits(call),
                      call.attr<bool>("zero_point"),
                      size < 0,
                      k,
                      n,
                      size < 0 ? k : size,
                      floats("weight"),
                      floats("scales"),
                      static_cast<int8_t*>(call["zero_points"].data)};
  call.Execute(SearchScales{levels, floats("importance")});
  RoundBlock block{levels, static_cast<const int32_t*>(call["order"].data), floats("feedback"),
                   static_cast<float*>(call.Scratch(k * n, Dtype::kFloat32)),
                   static_cast<int8_t*>(call["levels"].data)};
  for (; block.first < k; block.first += block.kRows) {
    const ScratchScope scope(*call.device);
    call.Execute(Gemm{Dtype::kFloat32,
                      Min(block.kRows, k - block.first),
                      n,
                      block.first,
                      {block.feedback + block.first * k, k},
                      {block.errors, n},
                      block.errors + block.first * n,
                      n});
    call.Execute(block);
  }
}

const Op kLevels{"gptq_levels",
                 {{"weight"}, {"feedback"}, {"importance"}, {"order"}},
                 {"levels", "scales", "zero_points"},
                 {{"weight_dtype", AttrType::kString},
                  {"group_size", AttrType::kInt},
                  {"zero_point", AttrType::kBool},
                  {"half", AttrType::kString}},
                 {InferShapes, InferDtypes, Run}};

const bool kRegistered = Register<kLevels>();

}  // namespace
}  // namespace paddle_ext::calibration
