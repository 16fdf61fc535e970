// moe_dispatch and moe_combine.
#include "moe/routing.h"
#include "op/checks.h"
#include "op/register.h"

namespace paddle_ext::moe {
namespace {

namespace dispatch {

void InferShapes(Call& call) {
  const Arg &x = call["x"], &logits = call["logits"];
  CheckRank(x, 2, "[tokens, H]");
  CheckRank(logits, 2, "[tokens, E]");
  const int64_t tokens = x.shape[0], experts = logits.shape[1], top_k = call.attr<int>("top_k");
  CheckShape(logits, {tokens, experts}, "a row for each token");
  if (!Matches(call["bias"].shape, {1, experts})) {  // FastDeploy holds it as one row.
    CheckShape(call["bias"], {experts}, "one for each expert; or [1, E]");
  }
  if (top_k < 1 || (experts >= 0 && top_k > experts)) {
    Refuse("top_k is ", top_k, "; it must be from 1 to the number of experts, ", experts);
  }
  if (tokens > INT32_MAX / top_k || experts > INT32_MAX / 2) {
    Refuse("logits has shape ", logits.shape,
           "; tokens * top_k must be below 2^31, and E below 2^30");
  }
  call.SetShape("sorted", {Scaled(tokens, top_k), x.shape[1]});
  call.SetShape("prefix_sum", {experts});
  call.SetShape("weights", {tokens, top_k});
  call.SetShape("rows", {tokens, top_k});
}

void InferDtypes(Call& call) {
  CheckDtype(call["x"], kHalfTypes);
  CheckDtype(call["logits"], {Dtype::kFloat32});
  CheckDtype(call["bias"], {Dtype::kFloat32});
  call.SetDtype("sorted", call["x"].dtype);
  call.SetDtype("prefix_sum", Dtype::kInt64);
  call.SetDtype("weights", Dtype::kFloat32);
  call.SetDtype("rows", Dtype::kInt32);
}

void Run(const Call& call) {
  const Arg &x = call["x"], &logits = call["logits"];
  call.Execute(MoeDispatch{
      x.dtype, x.shape[0], x.shape[1], static_cast<int>(logits.shape[1]), call.attr<int>("top_k"),
      call.attr<bool>("normalize"), x.data, static_cast<const float*>(logits.data),
      static_cast<const float*>(call["bias"].data), call["sorted"].data,
      static_cast<int64_t*>(call["prefix_sum"].data), static_cast<float*>(call["weights"].data),
      static_cast<int32_t*>(call["rows"].data)});
}

}  // namespace dispatch

namespace combine {

void InferShapes(Call& call) {
  const Arg &sorted = call["sorted"], &weights = call["weights"];
  CheckRank(sorted, 2, "[rows, H]");
  CheckRank(weights, 2, "[tokens, top_k]");
  CheckShape(call["rows"], weights.shape, "the shape of weights");
  call.SetShape("out", {weights.shape[0], sorted.shape[1]});
}

void InferDtypes(Call& call) {
  CheckDtype(call["sorted"], kHalfTypes);
  CheckDtype(call["weights"], {Dtype::kFloat32});
  CheckDtype(call["rows"], {Dtype::kInt32});
  call.SetDtype("out", call["sorted"].dtype);
}

void Run(const Call& call) {
  const Arg &sorted = call["sorted"], &weights = call["weights"];
  const MoeCombine job{sorted.dtype,
                       weights.shape[0],
                       sorted.shape[1],
                       weights.shape[1],
                       sorted.shape[0],
                       sorted.data,
                       static_cast<const float*>(weights.data),
                       static_cast<const int32_t*>(call["rows"].data),
                       call["out"].data};
  for (int64_t slot = 0; slot < weights.numel() && !call.device->gpu(); ++slot) {
    if (job.rows[slot] >= 0 && job.rows[slot] < job.sorted_rows) continue;
    Refuse("rows[", slot / job.top_k, ", ", slot % job.top_k, "] is ", job.rows[slot],
           "; it must be one of the ", job.sorted_rows, " rows of sorted");
  }
  call.Execute(job);
}

}  // namespace combine

const Op kDispatch{"moe_dispatch",
                   {{"x"}, {"logits"}, Optional("bias")},
                   {"sorted", "prefix_sum", "weights", "rows"},
                   {{"top_k", AttrType::kInt}, {"normalize", AttrType::kBool}},
                   {dispatch::InferShapes, dispatch::InferDtypes, dispatch::Run}};
const Op kCombine{"moe_combine",
                  {{"sorted"}, {"weights"}, {"rows"}},
                  {"out"},
                  {},
                  {combine::InferShapes, combine::InferDtypes, combine::Run}};

const bool kRegistered[] = {Register<kDispatch>(), Register<kCombine>()};

}  // namespace
}  // namespace paddle_ext::moe
