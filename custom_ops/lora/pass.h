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

// to[i] = from[rows[i]], for m rows whose width is a multiple of 8.
struct GatherRows {
  Dtype dtype;
  int64_t m, width;
  const int32_t* rows;
  Rows from, to;  // A fused pass may leave `to` null.

  HOST_DEVICE int64_t count() const { return m * width / 8; }

  template <typename T>
  HOST_DEVICE void Run(int64_t index) const {
    const int64_t row = index / (width / 8), column = index * 8 - row * width;
    Pack<T, 8>::At(to, row, column) = Pack<T, 8>::At(from, rows[row], column);
  }
};

// The products have the same x, unless a `gating` comes first and makes theirs. That is act in the
// forward. In the backward it is gate_grad, up_grad and act, in this order, and the first two are
// one x where one layer makes both. With groups, a `gather` may make x instead.
struct Pass {
  Dtype dtype;
  int64_t m;
  std::vector<Products> products;
  TokenGroups groups;
  std::optional<Gating> gating;
  std::optional<GatherRows> gather;
};

// The kernel's unit of work: 16 ranks of one adapter. A block takes kColumns columns of
// `rows` rows, or of a band of at most that many in a group.
struct PassPlan {
  static constexpr int kMostStrips = 4, kColumns = 512, kStepRows = 16, kWarps = 8;
  static constexpr int kMostBandRows = 512;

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
  Bands BandsOf(const Pass& pass) const { return {pass.groups, unsigned(rows)}; }
};

bool IsFusable(const Pass& pass, const Gpu& gpu);
Choice Choose(const Pass& pass, const Gpu& gpu);
Status Launch(const Pass& pass, const Queue& queue);

// The pass's second kernel, which adds up its partial sums and does each `next`.
Status LaunchFinish(const Pass& pass, const PassPlan& plan, const Queue& queue);

}  // namespace paddle_ext::lora
