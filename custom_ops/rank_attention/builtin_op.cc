// Paddle's built-in rank_attention, and its gradient.
#include "builtin/override.h"
#include "op/checks.h"
#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {
namespace {

using namespace builtin;

void Adapt(Call& call) { call.attrs.emplace_back("allow_tf32", false); }

// Paddle has freed the table by the time of the backward pass, so a term's block can only follow
// from its place in input_help. Ordering that by rank makes the gradient right for any table.
void RunByRank(const Call& call) { RunForward(call, HelpOrder::kByRank); }

void AdaptGrad(Call& call) {
  Adapt(call);
  const Arg &ranks = call["ins_rank"], &dy = call["out_grad"];
  const int max_rank = call.attr<int>("max_rank");
  Arg& table = call.inputs[1];
  CheckRank(dy, 2, "[B, C]");
  CheckShape(table, {dy.shape[0], 2 * int64_t{max_rank} + 1}, "[B, 2 * max_rank + 1]");
  CheckDtype(ranks, {Dtype::kFloat32, Dtype::kFloat64});
  if (ranks.numel() < dy.shape[0] || ranks.off_device) {
    Refuse("ins_rank has shape ", ranks.shape, "; it must be as rank_attention returns it");
  }
  table.dtype = Dtype::kInt32;
  table.data = call.device->Scratch(table.bytes());
  if (table.numel() <= 0) return;
  call.Execute(
      SlotTable{ranks.dtype, dy.shape[0], max_rank, ranks.data, static_cast<int*>(table.data)});
}

const std::vector<Dtype> kWideTypes = {Dtype::kFloat32, Dtype::kFloat64};
const Names kPaddle3 = {"3.0.0", "3.2.2", "3.3.1"};

const Kernel kForward = [] {
  Kernel kernel{
      "rank_attention",
      "rank_attention",
      {"x", "rank_offset", "rank_param", "max_rank", "max_size", "input_help", "out", "ins_rank"},
      kWideTypes,
      kPaddle3,
      Adapt};
  kernel.run = RunByRank;
  return kernel;
}();
const Kernel kGrad{"rank_attention_grad",
                   "rank_attention_backward",
                   {"x", "rank_offset", "rank_param", "input_help", "ins_rank", "out_grad",
                    "max_rank", "max_size", "rank_param_grad"},
                   kWideTypes,
                   kPaddle3,
                   AdaptGrad,
                   {"x", "rank_offset", "rank_param"}};

const bool kRegistered[] = {RegisterOverride<kForward, In, In, In, int, int, Out, Out, Out>(),
                            RegisterOverride<kGrad, In, In, In, In, In, In, int, int, Out>()};

}  // namespace
}  // namespace paddle_ext::rank_attention
