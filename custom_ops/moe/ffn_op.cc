// moe_expert_ffn_wint2, with FastDeploy's names.
#include "binding/checks.h"
#include "moe/moe.h"

namespace paddle_ext {
namespace {

constexpr const char *kLayers[] = {"up_gate_proj", "down_proj"},
                     *kCounts = "tokens_expert_prefix_sum";

// One of a layer's tensors. Upstream declares the scales optional, and needs them all.
const Arg& Of(const Call& call, const char* layer, const char* suffix) {
  const std::string name = layer + std::string(suffix);
  if (!call[name]) Refuse(name, " is None; it must be a tensor");
  return call[name];
}

void CheckLayer(const Call& call, const char* layer, int64_t experts, int64_t k, int64_t n) {
  CheckShape(Of(call, layer, "_weight"), {experts, Scaled(k, 1, 4), n},
             layer == kLayers[0] ? "[E, H / 4, 2 * I]" : "[E, I / 4, H]");
  CheckShape(Of(call, layer, "_local_scale"), {experts, Scaled(k, 1, 128), n},
             "a nibble for each group of 64 rows");
  for (const char* suffix : {"_scale", "_code_scale", "_code_zp"}) {
    CheckShape(Of(call, layer, suffix), {experts, n}, "one for each column");
  }
}

void InferShapes(Call& call) {
  const Arg &x = call["permute_input"], &up_gate = call["up_gate_proj_weight"];
  const bool low_latency = call.attr<bool>("used_in_ep_low_latency");
  CheckRank(x, 2 + low_latency, low_latency ? "[E, max_tokens, H]" : "[rows, H]");
  CheckRank(up_gate, 3, "[E, H / 4, 2 * I]");
  const int64_t experts = up_gate.shape[0], hidden = Scaled(up_gate.shape[1], 4),
                both = up_gate.shape[2];
  if ((hidden > 0 && hidden % 64 != 0) || (both > 0 && both % 128 != 0)) {
    Refuse("up_gate_proj_weight has shape ", up_gate.shape,
           "; it must be [E, H / 4, 2 * I], with H and I multiples of 64");
  }
  CheckShape(x, low_latency ? Shape{experts, x.shape[1], hidden} : Shape{x.shape[0], hidden},
             "to fit up_gate_proj_weight");
  CheckShape(call[kCounts], {experts}, "one for each expert");
  CheckShape(call["up_gate_proj_bias"], {experts, both}, "[E, 2 * I]");
  CheckLayer(call, kLayers[0], experts, hidden, both);
  CheckLayer(call, kLayers[1], experts, Scaled(both, 1, 2), hidden);
  call.SetShape("output_tensor", x.shape);
}

void InferDtypes(Call& call) {
  const Arg& x = call["permute_input"];
  CheckDtype(x, kHalfTypes);
  CheckDtype(call[kCounts], {Dtype::kInt64});
  CheckSameDtype(call["up_gate_proj_bias"], x);
  for (const char* layer : kLayers) {
    CheckDtype(Of(call, layer, "_weight"), {Dtype::kUInt8});
    CheckDtype(Of(call, layer, "_local_scale"), {Dtype::kUInt8});
    CheckDtype(Of(call, layer, "_code_scale"), {Dtype::kFloat32});
    CheckDtype(Of(call, layer, "_code_zp"), {Dtype::kFloat32});
    CheckSameDtype(Of(call, layer, "_scale"), x);
  }
  call.SetDtype("output_tensor", x.dtype);
}

WintxWeight WeightOf(const Call& call, const char* layer) {
  const Arg &weight = Of(call, layer, "_weight"), &scale = Of(call, layer, "_scale");
  const int64_t groups = weight.shape[1] / PackedRowsPerGroup(WintxFormat::kInt2);
  return {WintxFormat::kInt2,
          scale.dtype,
          weight.shape[0],
          groups,
          weight.shape[2],
          RoundUp(groups, 2),
          weight.data,
          static_cast<const uint8_t*>(Of(call, layer, "_local_scale").data),
          static_cast<const float*>(Of(call, layer, "_code_scale").data),
          static_cast<const float*>(Of(call, layer, "_code_zp").data),
          scale.data};
}

void CheckCounts(const ExpertRows& owners) {
  for (int64_t e = 0; e < owners.experts; ++e) {
    if (owners.IsValid(e)) continue;
    Refuse(kCounts, "[", e, "] is ", owners.counts[e], "; it must be from ",
           owners.capacity ? 0 : owners.First(e), " to ",
           owners.capacity ? owners.capacity : owners.rows);
  }
}

// The GPU's kernels count rows, tiles and the weights' groups of 8 columns in 32 bits.
void CheckCountable(const Call& call, const ExpertFfn& ffn) {
  constexpr int64_t kMaxSide = 1 << 24, kMaxArea = kMaxSide << 9;
  const int64_t side = Max(ffn.hidden(), 2 * ffn.inner()), rows = ffn.owners.rows;
  if (Max(side, rows) <= kMaxSide && (rows + 16 * ffn.owners.experts) * side <= kMaxArea) return;
  Refuse("permute_input has shape ", call["permute_input"].shape, " and up_gate_proj_weight ",
         call["up_gate_proj_weight"].shape,
         "; on a GPU, rows, H and 2 * I must each be at most 2^24, and (rows + 16 * E) * max(H, 2 "
         "* I) at most 2^33");
}

void Run(const Call& call) {
  const Arg &x = call["permute_input"], &counts = call[kCounts];
  if (x.numel() == 0 || call["down_proj_weight"].numel() == 0) return call.ZeroOutputs();
  const ExpertFfn ffn{{static_cast<const int64_t*>(counts.data), counts.numel(),
                       x.Count(0, x.rank() - 1), x.rank() == 3 ? x.shape[1] : 0},
                      WeightOf(call, kLayers[0]),
                      WeightOf(call, kLayers[1]),
                      x.data,
                      call["up_gate_proj_bias"].data,
                      call["output_tensor"].data};
  call.device->gpu() ? CheckCountable(call, ffn) : CheckCounts(ffn.owners);
  call.Execute(ffn);
}

const bool kRegistered = Register({"moe_expert_ffn_wint2",
                                   {{"permute_input"},
                                    {kCounts},
                                    {"up_gate_proj_weight"},
                                    {"down_proj_weight"},
                                    Optional("up_gate_proj_bias"),
                                    Optional("up_gate_proj_scale"),
                                    Optional("down_proj_scale"),
                                    Optional("up_gate_proj_local_scale"),
                                    Optional("up_gate_proj_code_scale"),
                                    Optional("up_gate_proj_code_zp"),
                                    Optional("down_proj_local_scale"),
                                    Optional("down_proj_code_scale"),
                                    Optional("down_proj_code_zp")},
                                   {"output_tensor"},
                                   {{"used_in_ep_low_latency", AttrType::kBool}},
                                   {InferShapes, InferDtypes, Run}});

}  // namespace
}  // namespace paddle_ext
