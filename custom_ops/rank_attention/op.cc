// rank_attention, its form without the helper outputs, and their gradients.
#include "op/checks.h"
#include "op/register.h"
#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {
namespace {

// Rows and pairs are counted in 32 bits, with room for rounding up.
constexpr int64_t kMaxCount = 1 << 30;

void InferShapes(Call& call) {
  const Arg &x = call["x"], &param = call["rank_param"];
  const int64_t max_rank = call.attr<int>("max_rank"), max_size = call.attr<int>("max_size");
  if (max_rank < 1 || max_rank > 1024)
    Refuse("max_rank is ", max_rank, "; it must be from 1 to 1024");
  if (max_size < 0) Refuse("max_size is ", max_size, "; it must be 0 or more");
  CheckRank(x, 2, "[B, D]");
  CheckRank(param, 2, "[max_rank * max_rank * D, C]");
  const int64_t rows = x.shape[0], d = x.shape[1], c = param.shape[1];
  if (rows * max_rank > kMaxCount || d > kMaxCount || c > kMaxCount) {
    Refuse("x has shape ", x.shape, " and rank_param ", param.shape,
           "; B * max_rank, D and C must each be at most 2^30");
  }
  CheckShape(call["rank_offset"], {rows, 2 * max_rank + 1}, "[B, 2 * max_rank + 1]");
  CheckShape(param, {Scaled(d, max_rank * max_rank), c}, "[max_rank * max_rank * D, C]");
  CheckShape(call["out_grad"], {rows, c}, "[B, C]");

  const int64_t padded = rows < 0 ? kUnknown : Max(rows, max_size);
  for (const auto& [name, width] :
       {std::pair{"input_help", Scaled(d, max_rank)}, {"ins_rank", 1}}) {
    call.SetShape(name, {padded, width});
    // As inputs, the helpers may have any padding.
    const Arg& helper = call[name];
    const bool long_enough = helper.rank() == 2 && helper.shape[0] >= rows;
    CheckShape(helper, {long_enough ? kUnknown : padded, width}, "as rank_attention returns it");
  }
  call.SetShape("out", {rows, c});
  call.SetShape("x_grad", x.shape);
  call.SetShape("rank_param_grad", param.shape);
}

void InferDtypes(Call& call) {
  const Arg& x = call["x"];
  CheckDtype(x, {Dtype::kFloat32, Dtype::kFloat64});
  CheckDtype(call["rank_offset"], {Dtype::kInt32, Dtype::kInt64});
  for (Arg& output : call.outputs) output.dtype = x.dtype;
  for (const char* name : {"rank_param", "input_help", "ins_rank", "out_grad"}) {
    CheckSameDtype(call[name], x);
  }
}

void CheckIndices(const RankTable& table) {
  for (int row = 0; row < table.rows; ++row) {
    if (table.InRange(row)) continue;
    Shape entries;
    for (int i = 0; i <= 2 * table.max_rank; ++i) entries.push_back(table.At(row, i));
    Refuse("rank_offset[", row, "] is ", entries,
           "; ranks must be at most max_rank = ", table.max_rank, ", and peer rows from 0 to ",
           table.rows - 1);
  }
}

RankProblem ProblemOf(const Call& call) {
  const Arg &x = call["x"], &offsets = call["rank_offset"];
  const RankTable table{offsets.data, offsets.dtype == Dtype::kInt64, static_cast<int>(x.shape[0]),
                        call.attr<int>("max_rank")};
  if (!call.device->gpu()) {
    CheckIndices(table);
  } else if (table.max_rank > kMaxGpuRank) {
    Refuse("max_rank is ", table.max_rank, "; on a GPU it must be at most ", kMaxGpuRank);
  }
  return {x.dtype, table, x.shape[1], call["rank_param"].shape[1], call.attr<bool>("allow_tf32")};
}

bool IsEmpty(const RankProblem& problem) {
  return problem.table.rows == 0 || problem.d == 0 || problem.c == 0;
}

void RunBySlot(const Call& call) { RunForward(call, HelpOrder::kBySlot); }

void RunGrad(const Call& call) {
  const RankProblem problem = ProblemOf(call);
  const Arg &help = call["input_help"], &dy = call["out_grad"];
  if (IsEmpty(problem)) return call.ZeroOutputs();
  if (const Arg& grad = call["x_grad"]) {
    call.Execute(RankProduct{problem, true, dy.data, call["rank_param"].data, grad.data});
  }
  if (const Arg& grad = call["rank_param_grad"]) {
    call.Execute(RankAttentionGrad{problem, (help ? help : call["x"]).data, help.present, dy.data,
                                   grad.data});
  }
}

const std::vector<Input> kInputs = {{"x"}, {"rank_offset"}, {"rank_param"}};
const std::vector<Attr> kAttrs = {
    {"max_rank", AttrType::kInt}, {"max_size", AttrType::kInt}, {"allow_tf32", AttrType::kBool}};
constexpr Steps kForwardSteps{InferShapes, InferDtypes, RunBySlot};

const Op kWithHelpers{
    "rank_attention", kInputs, {"input_help", "out", "ins_rank"}, kAttrs, kForwardSteps};
const Op kOutAlone{"rank_attention_out", kInputs, {"out"}, kAttrs, kForwardSteps};
const Op kGrad{"rank_attention_backward",
               {{"x"},
                {"rank_offset"},
                {"rank_param"},
                Optional("input_help"),
                Optional("ins_rank"),
                {"out_grad"}},
               {},
               kAttrs,
               {InferShapes, InferDtypes, RunGrad}};

const std::vector<std::string> kSaved = {"x", "rank_offset", "rank_param"};
const Gradient kGradients[] = {{"x", kSaved}, {"rank_param", kSaved}};

const bool kRegistered[] = {
    RegisterDifferentiable<kWithHelpers>(kGradients, {{"out_grad"}}, kGrad.steps),
    RegisterDifferentiable<kOutAlone>(kGradients, {{"out_grad"}}, kGrad.steps),
    RegisterCallableGrad<kGrad>({"x", "rank_param"})};

}  // namespace

void RunForward(const Call& call, HelpOrder order) {
  const RankProblem problem = ProblemOf(call);
  const void* x = call["x"].data;
  if (IsEmpty(problem)) call.ZeroOutputs();
  if (const Arg& help = call["input_help"]) {
    call.Execute(RankHelpers{problem, order, help.shape[0], x, help.data, call["ins_rank"].data});
  }
  if (IsEmpty(problem)) return;
  call.Execute(RankProduct{problem, false, x, call["rank_param"].data, call["out"].data});
}

}  // namespace paddle_ext::rank_attention
