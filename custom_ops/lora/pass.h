// A pass: one read of an activation, for the products of all the adapters that meet it.
#pragma once

#include <optional>
#include <vector>

#include "lora/gating.h"
#include "lora/lora.h"

namespace paddle_ext::lora {

// One adapter's products with x[m, width] under a mask. Either may be left out.
//
//   projected[m, padded rank] = T(x @ T(adapter))        grad = x^T @ cofactor[m, padded rank]
//
// `next` rounds an adapter for the main GEMM that follows, which here takes no launch of its own.
struct Products {
  Rows x;
  int64_t width;
  Mask mask;
  Adapter adapter;
  Rows projected, cofactor;
  Adapter grad{};
  RoundAdapter next{};
};

// The products have the same x, unless a `gating` comes first and makes theirs. That is act in the
// forward. In the backward it is gate_grad, up_grad and act, in this order, and the first two are
// one x where one layer makes both.
struct Pass {
  Dtype dtype;
  int64_t m;
  std::vector<Products> products;
  std::optional<Gating> gating;
};

// The kernel's unit of work: 16 ranks of one adapter. A block takes `rows` rows of kColumns
// columns.
struct PassPlan {
  static constexpr int kMostStrips = 4, kColumns = 512, kStepRows = 16, kWarps = 8;

  // Shared memory for one step of the inputs and of the cofactors, and for the projections' sums.
  static constexpr int StageBytes(int inputs, int cofactors) {
    return 2 * kStepRows * (inputs * kColumns + cofactors * kRankStep);
  }
  static constexpr int SumBytes(int projections) {
    return projections * kWarps * kStepRows * kRankStep * sizeof(float);
  }

  Products strips[kMostStrips];
  int count = 0;        // 0 if the kernel cannot do this pass, which is then made of GEMMs.
  int projections = 0;  // The first strips project, and either none or all have a gradient.
  bool sums_grads;
  int inputs, stages, shared_bytes;
  int64_t width, across, down, rows;
  float* projected_sums;  // [projections, across, m, 16]
  float* grad_sums;       // [count, down, 16, width] or [..., width, 16], as each adapter lies.

  PassPlan(const Pass& pass, const Gpu& gpu, Arena& arena);
};

bool IsFusable(const Pass& pass, const Gpu& gpu);
Choice Choose(const Pass& pass, const Gpu& gpu);
Status Launch(const Pass& pass, const Queue& queue);

// The pass's second kernel, which adds up its partial sums and does each `next`.
Status LaunchFinish(const Pass& pass, const PassPlan& plan, const Queue& queue);

}  // namespace paddle_ext::lora
