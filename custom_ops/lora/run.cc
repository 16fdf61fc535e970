#include "lora/run.h"

namespace paddle_ext::lora {
namespace {

void RunAsGemms(const Call& call, Dtype dtype, int64_t m, const Products& products) {
  const auto& [given, width, mask, adapter, projected, cofactor, grad, next] = products;
  const ScratchScope scope(*call.device);
  const int64_t rank = adapter.padded_rank();
  Rows x = given;
  if (mask && (projected || grad.data)) {
    x.data = call.Scratch(m * width, dtype);
    RunElementwise(call, Dropout{dtype, m * width, mask, given.data, x.data});
  }
  if (projected) {
    void* rounded = call.Scratch(width * rank, dtype);
    RunElementwise(call, RoundAdapter{dtype, adapter, width, {rounded, rank}});
    call.Execute(Gemm{dtype,
                      m,
                      rank,
                      width,
                      {x.data, x.stride},
                      {rounded, rank},
                      projected.data,
                      projected.stride});
  }
  if (grad.data) {
    void* sums = call.Scratch(width * rank, AccumulatorOf(dtype));
    Gemm gemm{dtype, width, rank, m, {x.data, x.stride, true}, {cofactor.data, cofactor.stride},
              sums,  rank};
    gemm.out_dtype = AccumulatorOf(dtype);
    call.Execute(gemm);
    RunElementwise(call, StoreAdapterGrad{dtype, sums, grad});
  }
  RunElementwise(call, next);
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
