// gated_mlp: out = down(f(gate(x)) * up(x)), on layers of any kind. Without `up`, the first layer
// makes both, with the gates first.
//
// Of the MLP's width, only gate and up are saved, as the output `wide`. The backward makes act
// again in the pass that turns gate and up into their gradients, in place, and that also does the
// three adapters' products of that width (lora/pass.cu).
//
// `mode` says what the caller needs:
//
//   "inference"   only out. The activation runs in up's epilogue, and `wide` is empty.
//   "training"    out, and what the backward reads
//   "replay"      only what the backward reads, as under recompute. out is zeros.
#include "layers/common_steps.h"

namespace paddle_ext::layers {
namespace {

enum Mode { kInference, kTraining, kReplay };

const std::vector<std::string> kWidening = {"gate_", "up_"}, kNarrowing = {"down_"};

Mode CheckMode(const Call& call) {
  return Mode(CheckOption(call, "mode", {"inference", "training", "replay"}));
}

const Arg& Activation(const Call& call) {
  return call["out_grad"] ? call["out_grad"] : CheckX(call);
}

struct Mlp {
  Layers first, down;
  int64_t width;         // Of gate, up and act.
  int64_t stored_width;  // Of `wide`, which is gate[m, stored N] and then any up[m, stored N].

  explicit Mlp(const Call& call)
      : first(LayersOf(call, kWidening)), down(LayersOf(call, kNarrowing)) {
    CheckShapes(first), CheckShapes(down);
    width = down[0].features.k, stored_width = 0;
    for (const Layer& layer : first) {
      const int64_t needed = Scaled(width, is_joined() ? 2 : 1);
      if (!Matches({layer.features.n}, {needed})) {
        Refuse(&layer == &first[0] ? "gate" : "up", "_weight has N = ", layer.features.n,
               "; it must have ", needed, ", as down_weight has K = ", width);
      }
      stored_width += layer.stored.n;
    }
  }

  bool is_joined() const { return first.size() == 1; }
  bool is_padded() const { return stored_width != 2 * width || down[0].stored.k != width; }
};

void InferShapes(Call& call) {
  const Mlp mlp(call);
  IsGelu(call);
  CheckHasAxis(Activation(call));
  const Shape x = WithLastSize(Activation(call).shape, mlp.first[0].features.k);
  const Shape out = WithLastSize(x, mlp.down[0].features.n);
  CheckShape(call["x"], x, "the last size is the weight's K");
  CheckShape(call["out_grad"], out, "the shape of out");
  CheckKeptShapes(call, x);
  call.SetShape("out", out);
  call.SetShape("wide", WithLastSize(x, CheckMode(call) == kInference ? 0 : mlp.stored_width));
  call.SetShape("hidden", WithLastSize(x, TotalRank(mlp.first) + TotalRank(mlp.down)));
  call.SetShape("x_grad", x);
  if (!call["x"]) InferParamGrads(call);
}

void InferDtypes(Call& call) {
  const Arg& x = Activation(call);
  Layers layers = LayersOf(call, kWidening);
  layers.push_back(std::move(LayersOf(call, kNarrowing)[0]));
  const Dtype dtype = CheckDtypes(layers, x);
  CheckKeptDtypes(call);
  for (Arg& output : call.outputs) output.dtype = x.dtype;
  call.SetDtype("wide", dtype), call.SetDtype("hidden", dtype);
  if (!call["x"]) InferParamGrads(call);
}

class Step {
 public:
  explicit Step(const Call& call)
      : call_(call),
        mlp_(call),
        dtype_(call["hidden"].dtype),
        m_(call["hidden"].rows()),
        act_stride_(mlp_.down[0].stored.k),
        first_(call, mlp_.first, dtype_, m_, call["hidden"].data),
        down_(call, mlp_.down, dtype_, m_,
              Advance(call["hidden"].data, m_ * TotalRank(mlp_.first), dtype_)) {}

  void Forward() {
    const Mode mode = CheckMode(call_);
    const void* x = ReadAs(call_, call_["x"], dtype_, mlp_.first[0].stored.k);
    first_.Run(first_.Projections(x));
    void* act = NewActivation(act_stride_);
    if (mode == kInference && !mlp_.is_padded() && first_.TryGated(x, act, IsGelu(call_))) {
      down_.Run(down_.Projections(act));
    } else {
      void* gate_up =
          mode == kInference ? call_.Scratch(m_ * mlp_.stored_width, dtype_) : call_["wide"].data;
      WriteGateUp(first_, x, gate_up);
      RunGating(GatingOf(gate_up, act), down_.Projections(act), mode != kReplay);
    }
    const Arg& out = call_["out"];
    if (mode == kReplay) return call_.device->Fill(out.data, 0, out.bytes());
    WriteAs(call_, out, dtype_, mlp_.down[0].stored.n,
            [&](void* to) { down_.Multiply(0, act, to); });
  }

  void Backward() {
    if (m_ == 0) return call_.ZeroOutputs();
    const Arg& saved = call_["wide"];
    const bool is_saved = saved && CheckMode(call_) != kInference;
    void* gate_up = is_saved ? saved.data : MakeGateUpAgain();
    const bool in_place = (saved.is_spare || !is_saved) && !mlp_.is_padded();
    void* gate_up_grad = in_place ? gate_up : NewActivation(mlp_.stored_width);
    std::vector<const void*> dys;
    for (size_t i = 0; i < mlp_.first.size(); ++i) dys.push_back(PartOf(gate_up_grad, i));

    first_.StartBackward(call_["x_grad"].present);
    ThroughDownAndGating(gate_up, gate_up_grad);
    const int64_t k = mlp_.first[0].stored.k;
    WriteAs(call_, call_["x_grad"], dtype_, k, [&](void* dx) { first_.InputGrad(dys, dx); });
    const void* x = first_.ReadsInput() ? ReadKept(call_, dtype_, k) : nullptr;
    first_.Run(first_.InputProducts(x));
    for (size_t i = 0; i < dys.size(); ++i) first_.BaseGrads(i, x, dys[i]);
  }

 private:
  // A gating leaves the padding alone, which a GEMM must read as zeros.
  void* NewActivation(int64_t stride) const {
    return mlp_.is_padded() ? call_.Zeros(m_ * stride, dtype_) : call_.Scratch(m_ * stride, dtype_);
  }

  // One layer's part of gate_up, or of its gradient.
  void* PartOf(void* gate_up, size_t layer) const {
    return Advance(gate_up, layer * m_ * mlp_.first[0].stored.n, dtype_);
  }

  std::pair<Rows, Rows> GateAndUp(void* gate_up) const {
    const Rows gate{gate_up, mlp_.first[0].stored.n};
    if (mlp_.is_joined()) return {gate, gate.From(mlp_.width, dtype_)};
    return {gate, {PartOf(gate_up, 1), mlp_.first[1].stored.n}};
  }

  lora::Gating GatingOf(void* gate_up, void* act) const {
    const auto [gate, up] = GateAndUp(gate_up);
    return {dtype_, IsGelu(call_), m_, mlp_.width, gate, up, {act, act_stride_}};
  }

  void WriteGateUp(const Siblings& first, const void* x, void* gate_up) const {
    for (size_t i = 0; i < mlp_.first.size(); ++i) first.Multiply(i, x, PartOf(gate_up, i));
  }

  void RunGating(const lora::Gating& gating, std::vector<lora::Products> products,
                 bool reads_act) const {
    const lora::Pass pass{dtype_, m_, std::move(products), {}, gating};
    mlp_.is_padded() ? lora::RunPass(call_, pass) : lora::RunGating(call_, pass, reads_act);
  }

  // For a second backward, after the first has overwritten gate and up.
  void* MakeGateUpAgain() const {
    Siblings first(call_, mlp_.first, dtype_, m_,
                   call_.Scratch(m_ * TotalRank(mlp_.first), dtype_));
    const void* x = ReadKept(call_, dtype_, mlp_.first[0].stored.k);
    void* gate_up = call_.Scratch(m_ * mlp_.stored_width, dtype_);
    first.Run(first.Projections(x));
    WriteGateUp(first, x, gate_up);
    return gate_up;
  }

  // Writes down's gradients, those of gate and up, and the first layers' dh and dB.
  void ThroughDownAndGating(void* gate_up, void* gate_up_grad) {
    const ScratchScope scope(*call_.device);
    const void* dy = ReadAs(call_, call_["out_grad"], dtype_, mlp_.down[0].stored.n);
    down_.StartBackward(true);
    down_.Run(down_.OutGradProducts(0, dy));
    void* act_grad = call_.Scratch(m_ * act_stride_, dtype_);
    down_.InputGrad({dy}, act_grad);

    void* act = mlp_.is_padded() ? NewActivation(act_stride_) : act_grad;
    lora::Gating gating = GatingOf(gate_up, down_.ReadsInput() ? act : nullptr);
    gating.act_grad = {act_grad, act_stride_};
    std::tie(gating.gate_grad, gating.up_grad) = GateAndUp(gate_up_grad);
    std::vector<lora::Products> products;
    for (size_t i = 0; i <= mlp_.first.size(); ++i) {
      const auto own = i < mlp_.first.size() ? first_.OutGradProducts(i, PartOf(gate_up_grad, i))
                                             : down_.InputProducts(act);
      products.insert(products.end(), own.begin(), own.end());
    }
    RunGating(gating, std::move(products), mlp_.down[0].grads.weight.present);
    down_.BaseGrads(0, act, dy);
  }

  const Call& call_;
  const Mlp mlp_;
  const Dtype dtype_;
  const int64_t m_, act_stride_;
  Siblings first_, down_;
};

const std::vector<std::string> kPrefixes = {"gate_", "up_", "down_"};

const Op kGatedMlp =
    OnLayers(WithKept({"gated_mlp",
                       {},
                       {"out", "wide", "hidden"},
                       {{"activation", AttrType::kString}, {"mode", AttrType::kString}},
                       {InferShapes, InferDtypes, [](const Call& call) { Step(call).Forward(); }}}),
             kPrefixes);

const bool kRegistered = RegisterInOneForm<kGatedMlp>(
    TrainedInputs(kPrefixes), AllButX(kGatedMlp, {Expendable("wide"), {"hidden"}, {"out_grad"}}),
    {InferShapes, InferDtypes, [](const Call& call) { Step(call).Backward(); }});

}  // namespace
}  // namespace paddle_ext::layers
