#include "lora/pass.h"

namespace paddle_ext::lora {
namespace {

constexpr int kMostStages = 8, kShortBand = 128;

const KernelName kPassKernel{"adapter, one pass"}, kGatingKernel{"adapter, one pass with gating"},
    kGroupedKernel{"adapters of experts, one pass"},
    kGroupedGatingKernel{"adapters of experts, one pass with gating"};

bool Suits(const Products& products, Dtype dtype) {
  const auto is_read = [&](const Adapter& adapter) {
    return (adapter.dtype == Dtype::kFloat32 || adapter.dtype == dtype) && adapter.rank > 0;
  };
  const auto& [x, width, mask, adapter, projected, cofactor, grad, next] = products;
  return (projected || grad.data) && is_read(adapter) && (!next.out || is_read(next.adapter)) &&
         (!grad.data || is_read(grad)) && Max(width, next.width) <= kLongestSide;
}

// Whether the kernel has an instance for these strips. It masks only its last tile.
bool HasInstance(const Pass& pass, const PassPlan& plan) {
  const bool is_backward = plan.inputs == 3;
  for (int i = 0; i < plan.count; ++i) {
    const Products& strip = plan.strips[i];
    const bool may_mask = is_backward ? i == 2 : pass.products.size() == 1;
    if (bool(strip.projected) != (i < plan.projections) ||
        bool(strip.grad.data) != plan.sums_grads || (strip.mask && !may_mask) ||
        (is_backward && strip.adapter.rank > kRankStep)) {
      return false;
    }
  }
  if (is_backward) return plan.count == 3 && plan.projections == 2 && plan.sums_grads;
  if (pass.gating) return plan.projections == plan.count && !plan.sums_grads;
  if (plan.projections > 0 && plan.sums_grads) return plan.count == 1;
  return plan.projections == 0 || plan.projections == plan.count;
}

// The partial sums grow with the rank. From two strips on they cost more than GEMMs do, unless the
// pass also saves reading x for another adapter, storing a masked x, or reading act.
bool AreGemmsFaster(const Pass& pass) {
  const Products& first = pass.products[0];
  return !pass.groups && pass.products.size() == 1 && !pass.gating && !first.mask &&
         first.adapter.rank > kRankStep;
}

// Returns the number of strips, or 0 if they are too many.
int CutIntoStrips(const Pass& pass, int64_t width, Products* strips) {
  int count = 0;
  for (const Products& whole : pass.products) {
    if (!Suits(whole, pass.dtype) || whole.width % width != 0) return 0;
    for (int64_t row = 0; row < whole.width; row += width) {
      for (int64_t rank = 0; rank < whole.adapter.rank; rank += kRankStep) {
        if (count == PassPlan::kMostStrips) return 0;
        Products& strip = strips[count++] = whole;
        strip.adapter = whole.adapter.From(row, rank), strip.grad = whole.grad.From(row, rank);
        strip.projected = whole.projected.From(rank, pass.dtype);
        strip.cofactor = whole.cofactor.From(rank, pass.dtype);
      }
    }
  }
  return count;
}

}  // namespace

PassPlan::PassPlan(const Pass& pass, const Gpu& gpu, Arena& arena) {
  if (pass.products.empty()) return;
  const std::optional<Gating>& gating = pass.gating;
  width = gating ? gating->width : pass.products[0].width;
  inputs = !gating ? 1 : gating->act_grad ? 3 : 2;
  if (SizeOf(pass.dtype) != 2 || pass.m == 0 || pass.m > kLongestSide || width == 0 ||
      width % 8 != 0 || (gating && (!gating->IsAligned() || pass.products.back().width != width))) {
    return;
  }
  count = CutIntoStrips(pass, width, strips);
  if (count == 0) return;
  while (projections < count && strips[projections].projected) ++projections;
  sums_grads = strips[0].grad.data;
  const int stage_bytes = StageBytes(inputs, sums_grads ? count : 0);
  const auto stages_for = [&](int blocks) {
    const int static_bytes = gpu.shared_bytes - gpu.dynamic_shared_bytes();
    const int room = gpu.shared_bytes / blocks - static_bytes - SumBytes(projections);
    return Min(room / stage_bytes, kMostStages);
  };
  // Bands are short, so a second block on the SM hides the start and the end of the first.
  const int resident = pass.groups && count == 1 && stages_for(2) >= 3 ? 2 : 1;
  stages = stages_for(resident);
  shared_bytes = SumBytes(projections) + stages * stage_bytes;
  if (stages < 2 || !HasInstance(pass, *this) || AreGemmsFaster(pass)) count = 0;

  // The gradients' partial sums grow with the number of blocks, so each SM gets only one.
  across = CeilDiv(width, kColumns);
  rows = RoundUp(CeilDiv(pass.m, Max(gpu.sm_count / across, 1)), kStepRows);
  down = CeilDiv(pass.m, rows);
  if (pass.groups) {
    // A band has partial sums of the gradients, so it is about an SM's share of the rows.
    rows = sums_grads ? Clamp(pass.m * across / gpu.sm_count / kShortBand * kShortBand, kShortBand,
                              PassPlan::kMostBandRows)
                      : kShortBand;
    down = BandsOf(pass).count();
  }
  projected_sums = arena.Take<float>(projections * across * pass.m * kRankStep);
  grad_sums = arena.Take<float>(sums_grads ? count * down * kRankStep * width : 0);
}

bool IsFusable(const Pass& pass, const Gpu& gpu) {
  Arena arena;
  return PassPlan(pass, gpu, arena).count > 0;
}

Choice Choose(const Pass& pass, const Gpu& gpu) {
  Arena arena;
  [[maybe_unused]] const PassPlan plan(pass, gpu, arena);
  if (pass.groups) return {pass.gating ? kGroupedGatingKernel : kGroupedKernel, arena.bytes()};
  return {pass.gating ? kGatingKernel : kPassKernel, arena.bytes()};
}

}  // namespace paddle_ext::lora
