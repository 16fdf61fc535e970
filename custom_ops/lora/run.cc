#include "lora/run.h"

#include <stdexcept>

namespace paddle_ext::lora {
namespace {

// The GEMM writes the gradient itself, unless that needs rounding or has padding.
void SumGrad(const Call& call, Dtype dtype, int64_t m, const Rows& x, const Products& products) {
  const Adapter& grad = products.grad;
  const int64_t width = products.width, rank = grad.padded_rank();
  const Operand x_t{x.data, x.stride, true},
      cofactor{products.cofactor.data, products.cofactor.stride};
  Gemm gemm{dtype, width, rank, m, x_t, cofactor, grad.data, grad.row_stride};
  gemm.out_dtype = AccumulatorOf(dtype);
  if (grad.dtype != gemm.out_dtype || grad.rank != rank || grad.width != width) {
    gemm.out = call.Scratch(width * rank, gemm.out_dtype), gemm.out_stride = rank;
    call.Execute(gemm);
    return RunElementwise(call, StoreAdapterGrad{dtype, gemm.out, grad});
  }
  if (grad.row_stride == 1) {  // It lies as its transpose.
    gemm.a = {cofactor.data, cofactor.stride, true}, gemm.b = {x.data, x.stride};
    gemm.m = rank, gemm.n = width, gemm.out_stride = grad.rank_stride;
  }
  gemm.scale = grad.scale, gemm.accumulate = grad.accumulate;
  call.Execute(gemm);
}

void RunAsGemms(const Call& call, Dtype dtype, int64_t m, const Products& products) {
  const auto& [given, width, mask, adapter, projected, cofactor, grad, next] = products;
  const ScratchScope scope(*call.device);
  const int64_t rank = adapter.padded_rank();
  Rows x = given;
  if (mask && (projected || grad.data)) {
    x.data = call.Scratch(m * width, dtype);
    RunElementwise(call, Dropout{dtype, m * width, mask, given.data, x.data});
  }
  void* rounded = projected ? call.Scratch(width * rank, dtype) : nullptr;
  RunElementwise(call, RoundAdapters{dtype, {dtype, adapter, width, {rounded, rank}}, next});
  if (projected) {
    const Operand a{x.data, x.stride}, b{rounded, rank};
    call.Execute(Gemm{dtype, m, rank, width, a, b, projected.data, projected.stride});
  }
  if (grad.data) SumGrad(call, dtype, m, x, products);
}

// On the CPU, where the groups' sizes can be read.
void RunEachGroup(const Call& call, const Pass& pass, const Products& whole) {
  for (int64_t g = 0; g < pass.groups.groups; ++g) {
    const int64_t first = pass.groups.First(g), m = pass.groups.Size(g);
    Products own = whole;
    for (Rows* rows : {&own.x, &own.projected, &own.cofactor})
      *rows = rows->Below(first, pass.dtype);
    for (Adapter* adapter : {&own.adapter, &own.grad, &own.next.adapter})
      *adapter = adapter->OfGroup(g);
    own.mask = own.mask.From(first * own.width);
    own.next.out = own.next.out.Below(g * own.next.width, pass.dtype);
    if (m > 0 || own.grad.data) RunAsGemms(call, pass.dtype, m, own);
  }
}

// On a GPU, as the projection and the gradient of as many ranks at a time as the kernel takes.
void RunInPieces(const Call& call, const Pass& pass, Products whole) {
  constexpr int kRanks = PassPlan::kMostStrips * kRankStep;
  for (int64_t rank = 0; rank < whole.adapter.rank; rank += kRanks) {
    for (const bool projects : {true, false}) {
      Products piece = whole;
      piece.adapter = whole.adapter.From(0, rank), piece.grad = whole.grad.From(0, rank);
      piece.adapter.rank = Min(piece.adapter.rank, kRanks);
      piece.projected = whole.projected.From(rank, pass.dtype);
      piece.cofactor = whole.cofactor.From(rank, pass.dtype);
      (projects ? piece.grad.data : piece.projected.data) = nullptr;
      if (!piece.projected && !piece.grad.data) continue;
      if (!TryFused(call, {pass.dtype, pass.m, {piece}, pass.groups})) {
        throw std::logic_error("the experts' op has let through adapters that no pass takes");
      }
      whole.next = {};
    }
  }
}

void RunUnfused(const Call& call, const Pass& pass, const Products& products) {
  if (!pass.groups) return RunAsGemms(call, pass.dtype, pass.m, products);
  call.device->gpu() ? RunInPieces(call, pass, products) : RunEachGroup(call, pass, products);
}

}  // namespace

bool TryFused(const Call& call, const Pass& pass) {
  const Gpu* gpu = call.device->gpu();
  if (!gpu || !IsFusable(pass, *gpu)) return false;
  call.Submit(pass);
  return true;
}

// Each kernel takes as many of the next products as it can, among those that have the same x.
void RunPass(const Call& call, const Pass& pass) {
  if (pass.gather) RunElementwise(call, *pass.gather);
  if (pass.gating) {
    RunElementwise(call, WeightGradParts{*pass.gating});
    RunElementwise(call, *pass.gating);
  }
  const auto end = pass.products.end();
  for (auto first = pass.products.begin(), last = first; first != end; first = last) {
    while (last != end && last->x.data == first->x.data && last->width == first->width) ++last;
    while (last != first && !TryFused(call, {pass.dtype, pass.m, {first, last}, pass.groups}))
      --last;
    if (last == first) RunUnfused(call, pass, *last++);
  }
}

void RunGating(const Call& call, const Pass& pass, bool reads_act) {
  Pass fused = pass;
  if (!reads_act) fused.gating->act = {};
  if (!TryFused(call, fused)) RunPass(call, pass);
}

void RunMaskedUpdate(const Call& call, const MaskedUpdate& update) {
  const auto& [dtype, m, width, rank, left, right, mask, out, accumulate, groups] = update;
  if (mask && call.device->gpu() && update.IsFusable()) return call.Submit(update);
  for (int64_t g = 0; groups && g < groups.groups; ++g) {
    const int64_t first = groups.First(g);
    RunMaskedUpdate(call, {dtype, groups.Size(g), width, rank, left.Below(first, dtype),
                           right.Below(g * width, dtype), mask.From(first * width),
                           Advance(out, first * width, dtype), accumulate});
  }
  if (groups || m == 0) return;
  const ScratchScope scope(*call.device);
  void* product = mask ? call.Scratch(m * width, dtype) : out;
  Gemm gemm{dtype,   m,    width, rank, {left.data, left.stride}, {right.data, right.stride, true},
            product, width};
  gemm.accumulate = accumulate && !mask;
  call.Execute(gemm);
  if (mask) RunElementwise(call, Dropout{dtype, m * width, mask, product, out, accumulate});
}

}  // namespace paddle_ext::lora
