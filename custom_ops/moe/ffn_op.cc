// moe_expert_ffn_wint2 and moe_expert_ffn, with FastDeploy's names. They differ only in how they
// read a layer's weight.
#include "lora/gating.h"
#include "moe/ffn.h"
#include "moe/limits.h"
#include "op/elementwise.h"
#include "op/register.h"
#include "weight_only/weight_only.h"
#include "wintx/wintx.h"

namespace paddle_ext::moe {
namespace {

using quantized_gemm::WeightSizes;

constexpr const char *kUpGate = "up_gate_proj", *kDown = "down_proj",
                     *kCounts = "tokens_expert_prefix_sum";

// One of a layer's tensors. Upstream declares the scales optional, and needs them all.
const Arg& Of(const Call& call, const char* layer, const char* suffix) {
  const std::string name = layer + std::string(suffix);
  if (!call[name]) Refuse(name, " is None; it must be a tensor");
  return call[name];
}

struct Int2Weights {
  static const char* ShapeOf(const Call&, const char* layer) {
    return layer == kUpGate ? "[E, H / 4, 2 * I]" : "[E, I / 4, H]";
  }

  static WeightSizes Sizes(const Call&, const Arg& weight) {
    return {Scaled(weight.shape[1], 4), weight.shape[2]};
  }

  static void CheckShapes(const Call& call, const char* layer, int64_t experts, WeightSizes sizes) {
    const auto [k, n] = sizes;
    CheckShape(Of(call, layer, "_weight"), {experts, Scaled(k, 1, 4), n}, ShapeOf(call, layer));
    CheckShape(Of(call, layer, "_local_scale"), {experts, Scaled(k, 1, 128), n},
               "a nibble for each group of 64 rows");
    for (const char* suffix : {"_code_scale", "_code_zp"}) {
      CheckShape(Of(call, layer, suffix), {experts, n}, "one for each column");
    }
  }

  static void CheckDtypes(const Call& call, const char* layer) {
    CheckDtype(Of(call, layer, "_weight"), {Dtype::kUInt8});
    CheckDtype(Of(call, layer, "_local_scale"), {Dtype::kUInt8});
    CheckDtype(Of(call, layer, "_code_scale"), {Dtype::kFloat32});
    CheckDtype(Of(call, layer, "_code_zp"), {Dtype::kFloat32});
  }

  static wintx::InterleavedInt2 Read(const Call& call, const char* layer) {
    const Arg &weight = Of(call, layer, "_weight"), &scale = Of(call, layer, "_scale");
    const int64_t groups = Sizes(call, weight).k / wintx::kWintxGroup;
    return {{wintx::WintxFormat::kInt2, scale.dtype, weight.shape[0], groups, weight.shape[2],
             RoundUp(groups, 2), weight.data,
             static_cast<const uint8_t*>(Of(call, layer, "_local_scale").data),
             static_cast<const float*>(Of(call, layer, "_code_scale").data),
             static_cast<const float*>(Of(call, layer, "_code_zp").data), scale.data}};
  }

  template <typename Body>
  static void Visit(const Call& call, Body body) {
    body(Read(call, kUpGate), Read(call, kDown));
  }
};

struct WeightOnlyWeights {
  static int Bits(const Call& call) {
    return 8 >> CheckOption(call, "quant_method", {"weight_only_int8", "weight_only_int4"});
  }

  static const char* ShapeOf(const Call& call, const char* layer) {
    if (Bits(call) == 8) return layer == kUpGate ? "[E, 2 * I, H]" : "[E, H, I]";
    return layer == kUpGate ? "[E, I, H]" : "[E, H / 2, I]";
  }

  static WeightSizes Sizes(const Call& call, const Arg& weight) {
    return {weight.shape[2], Scaled(weight.shape[1], 8 / Bits(call))};
  }

  static void CheckShapes(const Call& call, const char* layer, int64_t experts, WeightSizes sizes) {
    CheckShape(Of(call, layer, "_weight"), {experts, Scaled(sizes.n, Bits(call), 8), sizes.k},
               ShapeOf(call, layer));
  }

  static void CheckDtypes(const Call& call, const char* layer) {
    CheckDtype(Of(call, layer, "_weight"), {Dtype::kInt8});
  }

  static weight_only::PackedWeight Read(const Call& call, const char* layer) {
    const Arg &weight = Of(call, layer, "_weight"), &scale = Of(call, layer, "_scale");
    const auto [k, n] = Sizes(call, weight);
    return {scale.dtype, Bits(call),     -1, false, k, n, static_cast<uint8_t*>(weight.data),
            scale.data,  weight.shape[0]};
  }

  template <typename Body>
  static void Visit(const Call& call, Body body) {
    weight_only::VisitFormat(Read(call, kUpGate), [&](auto up_gate) {
      body(up_gate, decltype(up_gate){Read(call, kDown)});
    });
  }
};

template <typename Weights>
void InferShapes(Call& call) {
  const Arg &x = call["permute_input"], &up_gate = call["up_gate_proj_weight"];
  const bool low_latency = call.attr<bool>("used_in_ep_low_latency");
  CheckRank(x, 2 + low_latency, low_latency ? "[E, max_tokens, H]" : "[rows, H]");
  CheckRank(up_gate, 3, Weights::ShapeOf(call, kUpGate));
  const int64_t experts = up_gate.shape[0];
  const auto [hidden, both] = Weights::Sizes(call, up_gate);
  if ((hidden > 0 && hidden % 64 != 0) || (both > 0 && both % 128 != 0)) {
    Refuse("up_gate_proj_weight has shape ", up_gate.shape, "; it must be ",
           Weights::ShapeOf(call, kUpGate), ", with H and I multiples of 64");
  }
  CheckShape(x, low_latency ? Shape{experts, x.shape[1], hidden} : Shape{x.shape[0], hidden},
             "to fit up_gate_proj_weight");
  CheckShape(call[kCounts], {experts}, "one for each expert");
  CheckShape(call["up_gate_proj_bias"], {experts, both}, "[E, 2 * I]");
  const auto check_layer = [&](const char* layer, WeightSizes sizes) {
    Weights::CheckShapes(call, layer, experts, sizes);
    CheckShape(Of(call, layer, "_scale"), {experts, sizes.n}, "one for each column");
  };
  check_layer(kUpGate, {hidden, both});
  check_layer(kDown, {Scaled(both, 1, 2), hidden});
  call.SetShape("output_tensor", x.shape), call.SetShape("permute_input_grad", x.shape);
}

template <typename Weights>
void InferDtypes(Call& call) {
  const Arg& x = call["permute_input"];
  CheckDtype(x, kHalfTypes);
  CheckDtype(call[kCounts], {Dtype::kInt64});
  CheckSameDtype(call["up_gate_proj_bias"], x);
  for (const char* layer : {kUpGate, kDown}) {
    Weights::CheckDtypes(call, layer);
    CheckSameDtype(Of(call, layer, "_scale"), x);
  }
  call.outputs[0].dtype = x.dtype;
}

void CheckCounts(const TokenGroups& groups) {
  for (int64_t e = 0; e < groups.groups; ++e) {
    if (groups.IsValid(e)) continue;
    Refuse(kCounts, "[", e, "] is ", groups.counts[e], "; it must be from ",
           groups.capacity ? 0 : groups.First(e), " to ",
           groups.capacity ? groups.capacity : groups.tokens);
  }
}

// The gradient of x alone. The forward has kept nothing, so gate and up are made again.
template <typename Format>
void RunGrad(const Call& call, const ExpertFfn<Format>& ffn) {
  using Kernel = quantized_gemm::Kernel<Format>;
  const Dtype dtype = ffn.down.dtype;
  const int64_t m = ffn.groups.tokens, hidden = ffn.hidden(), inner = ffn.inner();
  void *wide = call.Zeros(m * 2 * inner, dtype), *act_grad = call.Zeros(m * inner, dtype);
  const void* dy = call["output_tensor_grad"].data;
  call.ZeroOutputs();
  call.Execute(Kernel{
      {dtype, false, m, hidden, 2 * inner, ffn.x, wide}, ffn.up_gate, {ffn.groups}, {{ffn.bias}}});
  call.Execute(Kernel{{dtype, true, m, hidden, inner, dy, act_grad}, ffn.down, {ffn.groups}});
  const Rows gate{wide, 2 * inner}, up = gate.From(inner, dtype);
  RunElementwise(call,
                 lora::Gating{dtype, false, m, inner, gate, up, {}, {act_grad, inner}, gate, up});
  call.Execute(Kernel{{dtype, true, m, 2 * inner, hidden, wide, call["permute_input_grad"].data},
                      ffn.up_gate,
                      {ffn.groups}});
}

template <typename Weights>
void Run(const Call& call) {
  const Arg &x = call["permute_input"], &counts = call[kCounts];
  if (x.numel() == 0 || call["down_proj_weight"].numel() == 0) return call.ZeroOutputs();
  const TokenGroups groups{static_cast<const int64_t*>(counts.data), counts.numel(), x.rows(),
                           x.rank() == 3 ? x.shape[1] : 0};
  Weights::Visit(call, [&](auto up_gate, auto down) {
    const ExpertFfn<decltype(down)> ffn{
        groups, up_gate, down, x.data, call["up_gate_proj_bias"].data, call["output_tensor"].data};
    call.device->gpu()
        ? CheckGpuLimits(x, call["up_gate_proj_weight"], groups, Max(ffn.hidden(), 2 * ffn.inner()))
        : CheckCounts(groups);
    call["output_tensor_grad"] ? RunGrad(call, ffn) : call.Execute(ffn);
  });
}

template <typename Weights>
Op MakeOp(const char* name, const std::vector<Input>& more_inputs, std::vector<Attr> attrs) {
  std::vector<Input> inputs = {{"permute_input"},
                               {kCounts},
                               {"up_gate_proj_weight"},
                               {"down_proj_weight"},
                               Optional("up_gate_proj_bias"),
                               Optional("up_gate_proj_scale"),
                               Optional("down_proj_scale")};
  inputs.insert(inputs.end(), more_inputs.begin(), more_inputs.end());
  attrs.push_back({"used_in_ep_low_latency", AttrType::kBool});
  return {name,
          inputs,
          {"output_tensor"},
          attrs,
          {InferShapes<Weights>, InferDtypes<Weights>, Run<Weights>}};
}

const Op kInt2Ffn =
    MakeOp<Int2Weights>("moe_expert_ffn_wint2",
                        {Optional("up_gate_proj_local_scale"), Optional("up_gate_proj_code_scale"),
                         Optional("up_gate_proj_code_zp"), Optional("down_proj_local_scale"),
                         Optional("down_proj_code_scale"), Optional("down_proj_code_zp")},
                        {});
const Op kWeightOnlyFfn =
    MakeOp<WeightOnlyWeights>("moe_expert_ffn", {}, {{"quant_method", AttrType::kString}});

template <const Op& kOp>
bool RegisterFfn() {
  std::vector<std::string> inputs;
  for (const Input& input : kOp.inputs) inputs.push_back(input.name);
  return RegisterDifferentiable<kOp>({{"permute_input", inputs}}, {{"output_tensor_grad"}},
                                     kOp.steps);
}

const bool kRegistered[] = {RegisterFfn<kInt2Ffn>(), RegisterFfn<kWeightOnlyFfn>()};

}  // namespace
}  // namespace paddle_ext::moe
