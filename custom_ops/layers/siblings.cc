#include "layers/siblings.h"

#include <algorithm>

#include "linear/linear.h"

namespace paddle_ext::layers {

using lora::Products;

Dtype CheckDtypes(const Layers& layers, const Arg& x) {
  const Dtype dtype = layers[0].CheckDtypes(x);
  for (size_t i = 1; i < layers.size(); ++i) {
    if (const Dtype own = layers[i].CheckDtypes(x); own != dtype) {
      Refuse("weight is multiplied in ", own, " for layer ", i, "; it must be in ", dtype,
             ", as the first layer's is");
    }
  }
  return dtype;
}

void CheckShapes(Layers& layers) {
  const auto sizes = [](const Layer& layer) { return Shape{layer.features.k, layer.stored.k}; };
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i].CheckShapes();
    if (i == 0 || Matches(sizes(layers[i]), sizes(layers[0]))) continue;
    Refuse("weight has K = ", sizes(layers[i]), " without and with padding for layer ", i,
           "; it must have ", sizes(layers[0]), ", as the first layer's has");
  }
}

int64_t TotalRank(const Layers& layers) {
  int64_t rank = 0;
  for (const Layer& layer : layers) {
    if (layer.rank < 0) return kUnknown;
    rank += layer.rank;
  }
  return rank;
}

Siblings::Siblings(const Call& call, const Layers& layers, Dtype dtype, int64_t m, void* hidden,
                   int64_t first_row)
    : call_(call),
      layers_(layers),
      dtype_(dtype),
      m_(m),
      k_(layers[0].stored.k),
      rank_(TotalRank(layers)),
      first_row_(first_row),
      hidden_(hidden),
      rounded_b_(layers.size()) {}

int64_t Siblings::RanksBefore(size_t layer) const {
  return layer ? RanksBefore(layer - 1) + layers_[layer - 1].rank : 0;
}

Rows Siblings::Hidden(size_t layer) const {
  return {hidden_ ? Advance(hidden_, m_ * RanksBefore(layer), dtype_) : nullptr,
          layers_[layer].rank};
}

std::vector<Products> Siblings::Projections(const void* x) {
  std::vector<Products> products;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    if (layer.rank == 0) continue;
    rounded_b_[i] = call_.Scratch(groups().groups * layer.stored.n * layer.rank, dtype_);
    products.push_back({{x, k_}, k_, layer.MaskFrom(first_row_), layer.A(), Hidden(i)});
    products.back().next = {dtype_, layer.B(), layer.stored.n, {rounded_b_[i], layer.rank}};
  }
  return products;
}

std::pair<Problem, LowRankUpdate> Siblings::Forward(size_t i, const void* x, void* out) const {
  const Layer& layer = layers_[i];
  const void* bias = ReadAs(call_, layer["bias"], dtype_, layer.stored.n);
  return {{dtype_, false, m_, k_, layer.stored.n, x, out},
          {{bias}, {Hidden(i).data, rounded_b_[i], layer.rank}}};
}

void Siblings::Multiply(size_t layer, const void* x, void* out) const {
  const auto [problem, epilogue] = Forward(layer, x, out);
  layers_[layer].Multiply(problem, epilogue);
}

bool Siblings::TryGated(const void* x, void* act, bool is_gelu) const {
  const bool is_joined = layers_.size() == 1;
  const Layer& up = layers_.back();
  const int64_t width = up.stored.n / (is_joined ? 2 : 1);
  if (up.steps().is_float || m_ * width == 0 ||
      (is_joined && (width % quantized_gemm::kChunk != 0 || width > INT32_MAX))) {
    return false;
  }
  auto [problem, epilogue] = Forward(layers_.size() - 1, x, act);
  problem.width = width;
  if (!up.CanGate(problem, epilogue)) return false;
  if (is_joined) {
    up.Multiply(problem, epilogue);
    problem.first_channel = width;
    if (epilogue.bias) epilogue.bias = Advance(epilogue.bias, width, dtype_);
    if (up.rank) epilogue.update.right = Advance(epilogue.update.right, width * up.rank, dtype_);
  } else {
    Multiply(0, x, act);
  }
  epilogue.onto_out = true, epilogue.is_gelu = is_gelu;
  up.Multiply(problem, epilogue);
  return true;
}

void Siblings::StartBackward(bool wants_x) {
  if (rank_ == 0) return;
  hidden_grad_ = {call_.Scratch(m_ * rank_, dtype_), rank_};
  if (wants_x) rounded_a_ = {call_.Scratch(groups().groups * k_ * rank_, dtype_), rank_};
}

std::vector<Products> Siblings::OutGradProducts(size_t i, const void* dy) const {
  const Layer& layer = layers_[i];
  const bool needs_dh = rounded_a_ || layer.grads.lora_a;
  if (layer.rank == 0 || (!needs_dh && !layer.grads.lora_b)) return {};
  const int64_t n = layer.stored.n, first = RanksBefore(i);
  const Rows dh = needs_dh ? hidden_grad_.From(first, dtype_) : Rows{};
  const lora::RoundAdapter next{dtype_, layer.A(), k_, rounded_a_.From(first, dtype_)};
  return {{{dy, n}, n, {}, layer.B(), dh, Hidden(i), layer.B(true), next}};
}

void Siblings::InputGrad(const std::vector<const void*>& dys, void* dx) const {
  if (m_ * k_ == 0) return;
  LowRankUpdate epilogue{{}, {hidden_grad_.data, rounded_a_.data, rank_}};
  const auto drops = [](const Layer& layer) { return bool(layer.MaskFrom(0)); };
  if (std::any_of(layers_.begin(), layers_.end(), drops)) {  // Masked updates cannot join a GEMM.
    epilogue.update = {};
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (layers_[i].rank == 0) continue;
      const int64_t first = RanksBefore(i);
      lora::RunMaskedUpdate(call_,
                            {dtype_, m_, k_, layers_[i].rank, hidden_grad_.From(first, dtype_),
                             rounded_a_.From(first, dtype_), layers_[i].MaskFrom(first_row_), dx,
                             epilogue.onto_out, groups()});
      epilogue.onto_out = true;
    }
  }
  for (size_t i = 0; i < layers_.size(); ++i) {
    layers_[i].Multiply({dtype_, true, m_, layers_[i].stored.n, k_, dys[i], dx}, epilogue);
    epilogue.update = {}, epilogue.onto_out = true;
  }
}

std::vector<Products> Siblings::InputProducts(const void* x) const {
  std::vector<Products> products;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    if (layer.rank == 0 || !layer.grads.lora_a) continue;
    const Rows dh = hidden_grad_.From(RanksBefore(i), dtype_);
    products.push_back({{x, k_}, k_, layer.MaskFrom(first_row_), layer.A(), {}, dh, layer.A(true)});
  }
  return products;
}

void Siblings::BaseGrads(size_t i, const void* x, const void* dy) const {
  const Layer& layer = layers_[i];
  const int64_t n = layer.stored.n;
  if (n == 0) return;
  if (!layer.steps().is_float) {
    return WriteAs(call_, layer.grads.bias, dtype_, n, [&](void* bias_grad) {
      call_.Execute(ColumnSum{dtype_, m_, n, dy, bias_grad});
    });
  }
  if (!layer.grads.weight && !layer.grads.bias) return;
  const linear::LinearProblem problem{
      dtype_, m_, k_, n, layer.steps().is_transposed, false, layer.allows_tf32(), x, nullptr};
  call_.Execute(
      linear::LinearV2Grad{problem, dy, nullptr, layer.grads.weight.data, layer.grads.bias.data});
}

bool Siblings::ReadsInput() const {
  return std::any_of(layers_.begin(), layers_.end(),
                     [](const Layer& layer) { return layer.grads.weight || layer.grads.lora_a; });
}

void Project(const Call& call, const Layers& layers, const std::vector<const Arg*>& outs) {
  const Arg& hidden = call["hidden"];
  const void* x = ReadAs(call, call["x"], hidden.dtype, layers[0].stored.k);
  Siblings siblings(call, layers, hidden.dtype, hidden.rows(), hidden.data);
  siblings.Run(siblings.Projections(x));
  for (size_t i = 0; i < layers.size(); ++i) {
    WriteAs(call, *outs[i], hidden.dtype, layers[i].stored.n,
            [&](void* out) { siblings.Multiply(i, x, out); });
  }
}

void ProjectGrad(const Call& call, const Layers& layers, Dtype dtype, int64_t m,
                 const std::vector<const Arg*>& out_grads,
                 const std::function<const void*()>& read_x) {
  if (m == 0) return call.ZeroOutputs();
  Siblings siblings(call, layers, dtype, m, call["hidden"].data);
  siblings.StartBackward(call["x_grad"].present);
  std::vector<const void*> dys;
  for (size_t i = 0; i < layers.size(); ++i) {
    const int64_t n = layers[i].stored.n;
    dys.push_back(*out_grads[i] ? ReadAs(call, *out_grads[i], dtype, n) : call.Zeros(m * n, dtype));
    siblings.Run(siblings.OutGradProducts(i, dys[i]));
  }
  WriteAs(call, call["x_grad"], dtype, layers[0].stored.k,
          [&](void* dx) { siblings.InputGrad(dys, dx); });
  const void* x = siblings.ReadsInput() ? read_x() : nullptr;
  siblings.Run(siblings.InputProducts(x));
  for (size_t i = 0; i < layers.size(); ++i) siblings.BaseGrads(i, x, dys[i]);
}

}  // namespace paddle_ext::layers
