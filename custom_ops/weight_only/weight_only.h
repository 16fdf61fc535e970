// Products with an int8 or int4 weight W[k, n], and conversions to and from its packed form.
#pragma once

#include "fused/plan.h"
#include "weight_only/layout.h"

namespace paddle_ext {

struct WeightOnlyGemm : Product {
  PackedWeight weight;
};

inline ProductPlan Plan(const WeightOnlyGemm& gemm, const Gpu& gpu) {
  const int cycles = gemm.weight.bits == 4 ? 48 : 90;
  return Plan(gemm, DecodeCost{cycles, cycles, 32768}, gpu);
}

template <int kBits>
Status LaunchWeightOnly(const WeightOnlyGemm& gemm, const ProductPlan& plan, const Queue& queue);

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

inline Choice Choose(const WeightOnlyGemm& gemm, const Gpu& gpu) {
  return Choose(gemm, Plan(gemm, gpu), gpu);
}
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
