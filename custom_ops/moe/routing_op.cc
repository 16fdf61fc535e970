// moe_dispatch and moe_combine, and their gradients.
#include "moe/routing_grad.h"
#include "op/checks.h"
#include "op/elementwise.h"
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

MoeDispatch JobOf(const Call& call, const Arg& x) {
  const Arg& logits = call["logits"];
  return {x.dtype,
          x.shape[0],
          x.shape[1],
          static_cast<int>(logits.shape[1]),
          call.attr<int>("top_k"),
          call.attr<bool>("normalize"),
          x.data,
          static_cast<const float*>(logits.data),
          static_cast<const float*>(call["bias"].data),
          call["sorted"].data,
          static_cast<int64_t*>(call["prefix_sum"].data),
          static_cast<float*>(call["weights"].data),
          static_cast<int32_t*>(call["rows"].data)};
}

void Run(const Call& call) { call.Execute(JobOf(call, call["x"])); }

// An output whose gradient is absent went unused.
void RunGrad(const Call& call) {
  const Arg &x_grad = call["x_grad"], &sorted_grad = call["sorted_grad"];
  const Arg &logits_grad = call["logits_grad"], &weights_grad = call["weights_grad"];
  if (!sorted_grad || !weights_grad) call.ZeroOutputs();
  if (x_grad && sorted_grad) {
    call.Execute(MoeCombine{x_grad.dtype, x_grad.shape[0], x_grad.shape[1], call.attr<int>("top_k"),
                            sorted_grad.shape[0], sorted_grad.data, nullptr,
                            static_cast<const int32_t*>(call["rows"].data), x_grad.data});
  }
  if (logits_grad && weights_grad) {
    RunElementwise(
        call, LogitsGrad{JobOf(call, call["logits"]), static_cast<const float*>(weights_grad.data),
                         static_cast<float*>(logits_grad.data)});
  }
}

constexpr Steps kGradSteps{[](Call& call) {
                             call.SetShape("x_grad", call["x"].shape);
                             call.SetShape("logits_grad", call["logits"].shape);
                           },
                           [](Call& call) {
                             call.SetDtype("x_grad", call["x"].dtype);
                             call.SetDtype("logits_grad", Dtype::kFloat32);
                           },
                           RunGrad};

}  // namespace dispatch

namespace combine {

void InferShapes(Call& call) {
  const Arg &sorted = call["sorted"], &weights = call["weights"];
  CheckRank(sorted, 2, "[rows, H]");
  CheckRank(weights, 2, "[tokens, top_k]");
  CheckShape(call["rows"], weights.shape, "the shape of weights");
  call.SetShape("out", {weights.shape[0], sorted.shape[1]});
  call.SetShape("sorted_grad", sorted.shape), call.SetShape("weights_grad", weights.shape);
  if (call["out_grad"] && weights.numel() > INT32_MAX) {
    Refuse("weights has shape ", weights.shape, "; for a gradient it must have below 2^31 values");
  }
}

void InferDtypes(Call& call) {
  CheckDtype(call["sorted"], kHalfTypes);
  CheckDtype(call["weights"], {Dtype::kFloat32});
  CheckDtype(call["rows"], {Dtype::kInt32});
  call.SetDtype("out", call["sorted"].dtype);
  call.SetDtype("sorted_grad", call["sorted"].dtype),
      call.SetDtype("weights_grad", Dtype::kFloat32);
}

void RunGrad(const Call& call, const MoeCombine& job) {
  const void* dy = call["out_grad"].data;
  if (const Arg& grad = call["weights_grad"]) {
    CombineDots dots{job, dy};
    dots.parts = static_cast<float*>(call.Scratch(dots.count(), Dtype::kFloat32));
    RunElementwise(call, dots);
    RunElementwise(call, SumParts{job.dtype, grad.numel(), dots.part_count(), nullptr, dots.parts,
                                  static_cast<float*>(grad.data)});
  }
  if (const Arg& grad = call["sorted_grad"]) {
    const FindReaders readers{
        job, static_cast<FindReaders::Span*>(call.Zeros(2 * job.sorted_rows, Dtype::kInt32))};
    RunElementwise(call, readers);
    RunElementwise(call, SortedGrad{readers, dy, grad.data});
  }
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
  call["out_grad"] ? RunGrad(call, job) : call.Execute(job);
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

const std::vector<std::string> kCombined = {"sorted", "weights", "rows"};

const bool kRegistered[] = {
    RegisterDifferentiable<kDispatch>(
        {{"x", {"x", "rows"}}, {"logits", {"logits", "prefix_sum", "weights", "rows"}}},
        {Optional("sorted_grad"), Optional("weights_grad")}, dispatch::kGradSteps),
    RegisterDifferentiable<kCombine>({{"sorted", kCombined}, {"weights", kCombined}},
                                     {{"out_grad"}}, kCombine.steps)};

}  // namespace
}  // namespace paddle_ext::moe
