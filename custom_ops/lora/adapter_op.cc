// The adapter's part of each op that has one.
#include <cmath>

#include "lora/lora.h"
#include "lora/steps.h"

namespace paddle_ext::lora {
namespace {

double DropoutOf(const Call& call) { return call["seed"] ? call.attr<double>("dropout") : 0; }

Adapter AdapterA(const Call& call) {
  const Arg& a = call["lora_a"];
  return {a.data, a.dtype, a.shape[0], a.shape[1], false, 1 / (1 - DropoutOf(call))};
}

Adapter AdapterB(const Call& call) {
  const Arg& b = call["lora_b"];
  return {b.data, b.dtype, b.shape[1], b.shape[0], true, call.attr<double>("scaling")};
}

template <typename Job>
void Execute(const Call& call, const Job& job) {
  if (job.count() > 0) call.Execute(Elementwise<Job>{job});
}

void RunPass(const Call& call, const Pass& pass) {
  if (call.device->gpu() && pass.IsFusable()) return call.Submit(pass);
  const auto [dtype, m, width] = std::tuple(pass.dtype, pass.m, pass.width);
  const int64_t rank = pass.adapter.padded_rank();
  if (pass.projected) {
    void* rounded = call.device->Scratch(width * rank * SizeOf(dtype));
    Execute(call, RoundAdapter{dtype, pass.adapter, width, rounded});
    call.Execute(
        Gemm{dtype, m, rank, width, {pass.x, width}, {rounded, rank}, pass.projected, rank});
  }
  if (pass.adapter_grad) {
    void* sums = call.device->Scratch(width * rank * SizeOf(AccumulatorOf(dtype)));
    Gemm gemm{dtype, width, rank, m, {pass.x, width, true}, {pass.cofactor, rank}, sums, rank};
    gemm.out_dtype = AccumulatorOf(dtype);
    call.Execute(gemm);
    Execute(call, StoreAdapterGrad{dtype, sums, pass.grad()});
  }
  Execute(call, pass.next);
}

}  // namespace

Op WithAdapter(std::string name, Op op, const Steps& steps) {
  op.name = std::move(name), op.steps = steps;
  op.inputs.insert(op.inputs.end(), {{"lora_a"}, {"lora_b"}, Optional("seed")});
  op.outputs.push_back("hidden");
  op.attrs.insert(op.attrs.end(), {{"scaling", AttrType::kDouble}, {"dropout", AttrType::kDouble}});
  return op;
}

std::vector<std::string> Saving(std::vector<std::string> base, std::vector<std::string> more) {
  base.insert(base.end(), {"lora_a", "lora_b", "seed"});
  base.insert(base.end(), more.begin(), more.end());
  return base;
}

void InferAdapterShapes(Call& call, WeightSizes features) {
  const Arg &a = call["lora_a"], &b = call["lora_b"];
  const double scaling = call.attr<double>("scaling"), dropout = call.attr<double>("dropout");
  if (!std::isfinite(scaling)) Refuse("scaling is ", scaling, "; it must be finite");
  if (!(dropout >= 0 && dropout < 1)) {
    Refuse("dropout is ", dropout, "; it must be at least 0 and less than 1");
  }
  CheckRank(a, 2, "[K, rank]");
  const int64_t rank = a.shape[1];
  CheckShape(a, {features.k, rank}, "[K, rank]");
  CheckShape(b, {rank, features.n}, "[rank, N]");
  CheckShape(call["seed"], {1}, "one value");
  const Shape hidden = WithLastSize(call[call["x"] ? "x" : "out_grad"].shape,
                                    rank < 0 ? kUnknown : RoundUp(rank, kRankStep));
  call.SetShape("hidden", hidden);
  call.SetShape("lora_a_grad", a.shape);
  call.SetShape("lora_b_grad", b.shape);
}

void InferAdapterDtypes(Call& call, Dtype gemm_dtype) {
  CheckDtype(call["lora_a"], kFloatTypes);
  CheckDtype(call["lora_b"], kFloatTypes);
  CheckDtype(call["seed"], {Dtype::kInt64});
  call.SetDtype("hidden", gemm_dtype);
  call.SetDtype("lora_a_grad", call["lora_a"].dtype);
  call.SetDtype("lora_b_grad", call["lora_b"].dtype);
}

Adapters::Adapters(const Call& call, Dtype dtype, int64_t m, WeightSizes sizes)
    : call_(call),
      dtype_(dtype),
      m_(m),
      k_(sizes.k),
      n_(sizes.n),
      rank_(AdapterA(call).padded_rank()) {}

void* Adapters::Scratch(int64_t rows, int64_t columns) const {
  return call_.device->Scratch(rows * columns * SizeOf(dtype_));
}

void Adapters::Drop(const void* from, void* to, bool accumulate) const {
  const auto* seed = static_cast<const int64_t*>(call_["seed"].data);
  Execute(call_, Dropout{dtype_, m_ * k_, DropoutOf(call_), seed, from, to, accumulate});
}

LowRank Adapters::Forward(const void* x) const {
  if (DropoutOf(call_) > 0) {
    void* dropped = Scratch(m_, k_);
    Drop(x, dropped);
    x = dropped;
  }
  void *h = call_["hidden"].data, *b = Scratch(n_, rank_);
  RunPass(
      call_,
      {dtype_, m_, k_, x, AdapterA(call_), h, nullptr, nullptr, {dtype_, AdapterB(call_), n_, b}});
  return {h, b, rank_};
}

void Adapters::Backward(const void* x, const void* dy, void* x_grad,
                        const std::function<void(const LowRank&)>& base_grad) const {
  void *a_grad = call_["lora_a_grad"].data, *b_grad = call_["lora_b_grad"].data;
  if (!x_grad && !a_grad && !b_grad) return;
  void* dh = x_grad || a_grad ? Scratch(m_, rank_) : nullptr;
  void* a = x_grad ? Scratch(k_, rank_) : nullptr;
  RunPass(call_, {dtype_,
                  m_,
                  n_,
                  dy,
                  AdapterB(call_),
                  dh,
                  call_["hidden"].data,
                  b_grad,
                  {dtype_, AdapterA(call_), k_, a}});

  // With dropout the update is masked, so it cannot join the main GEMM. One tensor holds the masked
  // update, and after that the masked x.
  const LowRank update{dh, a, rank_};
  void* masked = DropoutOf(call_) > 0 && dh ? Scratch(m_, k_) : nullptr;
  if (x_grad) base_grad(masked ? LowRank{} : update);
  if (x_grad && masked) {
    call_.Execute(update.Into(dtype_, m_, k_, masked));
    Drop(masked, x_grad, true);
  }
  if (!a_grad) return;
  if (masked) Drop(x, masked);
  RunPass(call_, {dtype_, m_, k_, masked ? masked : x, AdapterA(call_), nullptr, dh, a_grad});
}

}  // namespace paddle_ext::lora
