// Products with an int8 or int4 weight W[k, n], and conversions to and from its packed form.
#pragma once

#include "common/column_sum.h"
#include "common/gemm.h"
#include "weight_only/layout.h"

namespace paddle_ext {

// Forward:  out[m, n] = in[m, k] @ W + bias.        Backward:  out[m, k] = in[m, n] @ W^T.
struct WeightOnlyGemm {
  PackedWeight weight;
  bool backward;
  int64_t m;
  const void *in, *bias;
  void* out;

  HOST_DEVICE int64_t depth() const { return backward ? weight.n : weight.k; }
  HOST_DEVICE int64_t width() const { return backward ? weight.k : weight.n; }
};

// The part of W that makes columns [first, first + width) of a product, as [channels, depth].
struct Panel {
  int64_t first_channel, channels, first_k, depth;

  static Panel Of(const WeightOnlyGemm& gemm, int64_t first, int64_t width) {
    return gemm.backward ? Panel{0, gemm.weight.n, first, width}
                         : Panel{first, width, 0, gemm.weight.k};
  }
};

// The plain product that makes those columns from the dequantized panel.
inline Gemm PanelProduct(const WeightOnlyGemm& gemm, int64_t first, int64_t width,
                         const void* panel) {
  const Dtype dtype = gemm.weight.dtype;
  return {dtype,
          gemm.m,
          width,
          gemm.depth(),
          {gemm.in, gemm.depth()},
          {panel, gemm.backward ? width : gemm.depth(), !gemm.backward},
          Advance(gemm.out, first, dtype),
          gemm.width(),
          gemm.bias ? Advance(gemm.bias, first, dtype) : nullptr};
}

struct WeightDequantize {
  PackedWeight weight;
  void* out;  // [k, n]
};

struct WeightQuantize {
  const void* x;  // [k, n]
  PackedWeight weight;
  bool arch70;
};

struct ConvertArch70 {
  const uint8_t* arch70_codes;
  PackedWeight weight;
};

Choice Choose(const WeightOnlyGemm& gemm, const Gpu& gpu);
inline Choice Choose(const WeightDequantize&, const Gpu&) { return {"dequantize"}; }
inline Choice Choose(const WeightQuantize&, const Gpu&) { return {"quantize"}; }
inline Choice Choose(const ConvertArch70&, const Gpu&) { return {"repack"}; }

void RunOnCpu(const WeightOnlyGemm& gemm);
void RunOnCpu(const WeightDequantize& job);
void RunOnCpu(const WeightQuantize& job);
void RunOnCpu(const ConvertArch70& job);

Status Launch(const WeightOnlyGemm& gemm, const Queue& queue);
Status Launch(const WeightDequantize& job, const Queue& queue);
Status Launch(const WeightQuantize& job, const Queue& queue);
Status Launch(const ConvertArch70& job, const Queue& queue);

}  // namespace paddle_ext
