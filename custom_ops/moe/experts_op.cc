// grouped_experts: a mixture of gated MLPs on stacks of packed weights, with or without adapters.
// With e = expert_ids[token, j]:
//
//   out[token] = the sum over j of down_e(weights[token, j] * f(gate_e(x[token])) * up_e(x[token]))
//
// Each (token, j) is a slot. The slots are sorted by expert into rows, and each step is then one
// kernel for all experts, which reads their rows' counts on the device:
//
//   forward    gather x, project | up_gate | gating, project | down | combine
//   backward   gather dy, dh, dB | down^T | gating, dh, dB, dA | up_gate^T | combine | gather x, dA
//
// As in gated_mlp, only gate and up are saved, as `wide`, and their gradients overwrite them. The
// routing weight goes into the gating, so its gradient needs no expert's result (lora/gating.h).
#include "layers/common_steps.h"
#include "moe/limits.h"
#include "moe/routing_grad.h"

namespace paddle_ext::moe {
namespace {

using layers::IsGelu;
using layers::Layers;
using layers::Siblings;

Layers StackOf(const Call& call, const char* prefix) {
  Layers layers;
  layers.emplace_back(call, prefix, true);
  return layers;
}

struct Experts {
  Layers up_gate, down;
  int64_t count, hidden, inner;

  explicit Experts(const Call& call)
      : up_gate(StackOf(call, "up_gate_")), down(StackOf(call, "down_")) {
    up_gate[0].CheckShapes(), down[0].CheckShapes();
    count = down[0].groups.groups, hidden = down[0].stored.n, inner = down[0].stored.k;
    const auto sizes = [](const layers::Layer& layer) {
      return Shape{layer.groups.groups, layer.features.k, layer.features.n};
    };
    const bool is_whole = Max(hidden, 0) % 64 == 0 && Max(inner, 0) % 64 == 0;
    if (!is_whole || !Matches(sizes(down[0]), {count, inner, hidden}) ||
        !Matches(sizes(up_gate[0]), {count, hidden, Scaled(inner, 2)}) ||
        !Matches({up_gate[0].stored.k, up_gate[0].stored.n}, {hidden, Scaled(inner, 2)})) {
      Refuse("up_gate_weight has matrices ", sizes(up_gate[0]), " and down_weight ", sizes(down[0]),
             "; they must be [E, H, 2 * I] and [E, I, H], with H and I multiples of 64");
    }
  }
};

void InferShapes(Call& call) {
  const Experts experts(call);
  const Arg &x = layers::CheckX(call), &ids = call["expert_ids"];
  IsGelu(call);
  CheckHasAxis(x);
  CheckShape(x, WithLastSize(x.shape, experts.hidden), "the last size is the experts' H");
  CheckRank(ids, 2, "[tokens, top_k]");
  CheckShape(ids, {x.rows(), ids.shape[1]}, "[tokens, top_k]");
  CheckShape(call["weights"], ids.shape, "the shape of expert_ids");
  CheckShape(call["out_grad"], x.shape, "the shape of out");
  if (ids.numel() > INT32_MAX || (experts.count == 0 && ids.numel() > 0)) {
    Refuse("expert_ids has shape ", ids.shape, ", for ", experts.count,
           " experts; it must have below 2^31 values, and none if there is no expert");
  }
  const int64_t first = experts.up_gate[0].rank, second = experts.down[0].rank;
  call.SetShape("out", x.shape), call.SetShape("x_grad", x.shape);
  call.SetShape("wide", {ids.numel(), call.attr<int>("wanted") ? Scaled(experts.inner, 2) : 0});
  call.SetShape("hidden", {ids.numel(), Min(first, second) < 0 ? kUnknown : first + second});
  if (call["out_grad"]) layers::InferParamGrads(call);
}

void InferDtypes(Call& call) {
  const Arg& x = layers::CheckX(call);
  if (!call["weights"]) Refuse("weights is None; it must be a tensor");
  CheckDtype(call["expert_ids"], {Dtype::kInt32, Dtype::kInt64});
  CheckDtype(call["weights"], kFloatTypes);
  Layers both = StackOf(call, "up_gate_");
  both.emplace_back(call, "down_", true);
  const Dtype dtype = layers::CheckDtypes(both, x);
  for (const char* name : {"up_gate_lora_a", "up_gate_lora_b", "down_lora_a", "down_lora_b"}) {
    CheckDtype(call[name], {Dtype::kFloat32, dtype});
  }
  for (Arg& output : call.outputs) output.dtype = x.dtype;
  call.SetDtype("wide", dtype), call.SetDtype("hidden", dtype);
  if (call["out_grad"]) layers::InferParamGrads(call);
}

class Step {
 public:
  explicit Step(const Call& call)
      : call_(call),
        experts_(call),
        dtype_(call["hidden"].dtype),
        m_(call["expert_ids"].numel()),
        hidden_(experts_.hidden),
        inner_(experts_.inner) {}

  void Run() {
    if (m_ * hidden_ * inner_ == 0) return call_.ZeroOutputs();
    Sort();
    x_ = ReadAs(call_, call_["x"], dtype_, hidden_);
    by_row_ = call_.Scratch(m_ * hidden_, dtype_);
    void* kept = call_["hidden"].data;
    Siblings up_gate(call_, experts_.up_gate, dtype_, m_, kept);
    Siblings down(call_, experts_.down, dtype_, m_,
                  Advance(kept, m_ * experts_.up_gate[0].rank, dtype_));
    call_["out_grad"] ? Backward(up_gate, down) : Forward(up_gate, down);
  }

 private:
  template <typename T>
  T* New(int64_t count) const {
    return static_cast<T*>(call_.device->Scratch(count * sizeof(T)));
  }

  // The backward sorts again, which costs less than three more saved tensors would.
  void Sort() {
    const Arg& ids = call_["expert_ids"];
    const void* weights = ReadAs(call_, call_["weights"], Dtype::kFloat32, ids.shape[1]);
    sort_ = {m_,
             int(experts_.count),
             int(ids.shape[1]),
             ids.dtype,
             ids.data,
             New<int64_t>(experts_.count),
             New<int32_t>(m_),
             static_cast<const float*>(weights),
             New<int32_t>(m_),
             New<float>(m_)};
    groups_ = experts_.up_gate[0].groups =
        experts_.down[0].groups = {sort_.ends, experts_.count, m_};
    if (call_.device->gpu())
      CheckGpuLimits(ids, call_["up_gate_weight"], groups_, Max(hidden_, 2 * inner_));
    for (int64_t slot = 0; slot < m_ && !call_.device->gpu(); ++slot) {
      if (sort_.Exists(sort_.Id(slot))) continue;
      Refuse("expert_ids[", slot / sort_.top_k, ", ", slot % sort_.top_k, "] is ", sort_.Id(slot),
             "; it must be from 0 to ", experts_.count - 1);
    }
    call_.Execute(sort_);
  }

  // Gives each row of by_row_ its token's values, for the products on it. One kernel for all of
  // that need not store them, unless a GEMM reads them.
  void Gather(const void* by_token, std::vector<lora::Products> products, bool is_read) const {
    const Rows to{by_row_, hidden_};
    lora::Pass pass{dtype_, m_, std::move(products), groups_};
    pass.gather = {
        dtype_, m_, hidden_, sort_.row_tokens, {by_token, hidden_}, is_read ? to : Rows{}};
    if ((pass.products.empty() && !is_read) || lora::TryFused(call_, pass)) return;
    pass.gather->to = to;
    lora::RunPass(call_, pass);
  }

  // Adds up each token's rows of by_row_.
  void Combine(const Arg& result) const {
    WriteAs(call_, result, dtype_, hidden_, [&](void* to) {
      call_.Execute(MoeCombine{dtype_, result.rows(), hidden_, sort_.top_k, m_, by_row_, nullptr,
                               sort_.rows, to});
    });
  }

  lora::Gating GatingOf(void* wide, void* act) const {
    const Rows gate{wide, 2 * inner_};
    lora::Gating gating{dtype_,       IsGelu(call_), m_, inner_, gate, gate.From(inner_, dtype_),
                        {act, inner_}};
    gating.row_weights = sort_.row_weights;
    return gating;
  }

  void* WriteGateUp(Siblings& up_gate, void* wide) const {
    Gather(x_, up_gate.Projections(by_row_), true);
    up_gate.Multiply(0, by_row_, wide);
    return wide;
  }

  void Forward(Siblings& up_gate, Siblings& down) const {
    const Arg& saved = call_["wide"];
    void* wide =
        WriteGateUp(up_gate, saved.numel() ? saved.data : call_.Scratch(m_ * 2 * inner_, dtype_));
    void* act = call_.Scratch(m_ * inner_, dtype_);
    lora::RunGating(call_, {dtype_, m_, down.Projections(act), groups_, GatingOf(wide, act)}, true);
    down.Multiply(0, act, by_row_);
    Combine(call_["out"]);
  }

  void Backward(Siblings& up_gate, Siblings& down) const {
    const Arg& saved = call_["wide"];
    void* wide_grad = saved && saved.is_spare ? saved.data : call_.Scratch(m_ * 2 * inner_, dtype_);
    if (!saved) {  // A first backward has overwritten it.
      Siblings again(call_, experts_.up_gate, dtype_, m_,
                     call_.Scratch(m_ * experts_.up_gate[0].rank, dtype_));
      WriteGateUp(again, wide_grad);
    }
    up_gate.StartBackward(call_["x_grad"].present), down.StartBackward(true);
    Gather(ReadAs(call_, call_["out_grad"], dtype_, hidden_), down.OutGradProducts(0, by_row_),
           true);
    void* act_grad = call_.Scratch(m_ * inner_, dtype_);
    down.InputGrad({by_row_}, act_grad);
    ThroughGating(up_gate, down, saved ? saved.data : wide_grad, wide_grad, act_grad);
    if (call_["x_grad"]) up_gate.InputGrad({wide_grad}, by_row_);
    Combine(call_["x_grad"]);
    Gather(x_, up_gate.InputProducts(by_row_), false);
  }

  // Writes the gradients of gate, up and the weights, up_gate's dh and dB, and down's dA.
  void ThroughGating(const Siblings& up_gate, const Siblings& down, void* wide, void* wide_grad,
                     void* act_grad) const {
    lora::Gating gating = GatingOf(wide, down.ReadsInput() ? act_grad : nullptr);
    gating.act_grad = {act_grad, inner_}, gating.gate_grad = {wide_grad, 2 * inner_};
    gating.up_grad = gating.gate_grad.From(inner_, dtype_);
    const int64_t parts = inner_ / lora::Gating::kPart;
    if (call_["weights_grad"]) gating.weight_grad_parts = New<float>(m_ * parts);
    lora::Pass pass{dtype_, m_, up_gate.OutGradProducts(0, wide_grad), groups_, gating};
    for (const lora::Products& each : down.InputProducts(act_grad)) pass.products.push_back(each);
    lora::RunGating(call_, pass, false);
    WriteAs(call_, call_["weights_grad"], Dtype::kFloat32, sort_.top_k, [&](void* to) {
      RunElementwise(call_, SumParts{dtype_, m_, parts, sort_.rows, gating.weight_grad_parts,
                                     static_cast<float*>(to)});
    });
  }

  const Call& call_;
  Experts experts_;
  const Dtype dtype_;
  const int64_t m_, hidden_, inner_;
  SortSlots sort_;
  TokenGroups groups_;
  const void* x_;
  void* by_row_;  // [m, H]: in turn x, the results, and their gradients.
};

const Op kExperts =
    layers::OnLayers({"grouped_experts",
                      {{"expert_ids"}, Optional("weights")},
                      {"out", "wide", "hidden"},
                      {{"activation", AttrType::kString}},
                      {InferShapes, InferDtypes, [](const Call& call) { Step(call).Run(); }}},
                     {"up_gate_", "down_"});

const bool kRegistered = RegisterInOneForm<kExperts>(
    {"x", "weights", "up_gate_lora_a", "up_gate_lora_b", "down_lora_a", "down_lora_b"},
    layers::AllButX(kExperts, {Optional("x"), Expendable("wide"), {"hidden"}, {"out_grad"}}),
    kExperts.steps);

}  // namespace
}  // namespace paddle_ext::moe
