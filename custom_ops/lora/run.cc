#include "lora/run.h"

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

}  // namespace

bool TryFused(const Call& call, const Pass& pass) {
  const Gpu* gpu = call.device->gpu();
  if (!gpu || !IsFusable(pass, *gpu)) return false;
  call.Submit(pass);
  return true;
}

// Each kernel takes as many of the next products as it can, among those that have the same x.
void RunPass(const Call& call, const Pass& pass) {
  if (pass.gating) RunElementwise(call, *pass.gating);
  const auto end = pass.products.end();
  for (auto first = pass.products.begin(), last = first; first != end; first = last) {
    while (last != end && last->x.data == first->x.data && last->width == first->width) ++last;
    while (last != first && !TryFused(call, {pass.dtype, pass.m, {first, last}})) --last;
    if (last == first) RunAsGemms(call, pass.dtype, pass.m, *last++);
  }
}

void RunMaskedUpdate(const Call& call, const MaskedUpdate& update) {
  const auto& [dtype, m, width, rank, left, right, mask, out, accumulate] = update;
  if (mask && call.device->gpu() && update.IsFusable()) return call.Submit(update);
  const ScratchScope scope(*call.device);
  void* product = mask ? call.Scratch(m * width, dtype) : out;
  Gemm gemm{dtype,   m,    width, rank, {left.data, left.stride}, {right.data, right.stride, true},
            product, width};
  gemm.accumulate = accumulate && !mask;
  call.Execute(gemm);
  if (mask) RunElementwise(call, Dropout{dtype, m * width, mask, product, out, accumulate});
}

}  // namespace paddle_ext::lora
