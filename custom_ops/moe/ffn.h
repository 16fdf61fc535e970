// The experts' feed-forward layers. For the rows x of each expert, with its weights W1 and W2:
//
//   h = T(x @ W1 + bias)      a = T(silu(h[:, :I]) * h[:, I:])      out = T(a @ W2)
//
// These are two grouped quantized GEMMs, on weights of any format that can be stacked. The first
// has the SwiGLU epilogue, so h never reaches memory. Rows that belong to no expert are zero in
// `out`.
#pragma once

#include <memory>

#include "quantized_gemm/kernel.h"

namespace paddle_ext::moe {

using quantized_gemm::Grouped;

template <typename Format>
struct ExpertFfn {
  using First = quantized_gemm::Kernel<Format, Grouped, quantized_gemm::SwiGlu>;
  using Second = quantized_gemm::Kernel<Format, Grouped, quantized_gemm::AddBias>;

  TokenGroups groups;
  Format up_gate, down;
  const void *x, *bias;
  void* out;

  int64_t hidden() const { return down.sizes().n; }
  int64_t inner() const { return down.sizes().k; }

  First UpGate(const Grouped& scheduler, void* a) const {
    return {{down.dtype, false, groups.tokens, hidden(), 2 * inner(), x, a},
            up_gate,
            scheduler,
            {bias}};
  }

  Second Down(const Grouped& scheduler, const void* a) const {
    return {{down.dtype, false, groups.tokens, inner(), hidden(), a, out}, down, scheduler, {}};
  }
};

// The workspace on a GPU. The tile depends only on the groups and the format, so both GEMMs get the
// same one, and share one list.
struct FfnWorkspace {
  quantized_gemm::Plan plan;
  Grouped scheduler;
  void* activations;

  template <typename Format>
  FfnWorkspace(const ExpertFfn<Format>& ffn, const Gpu& gpu, Arena& arena)
      : plan(ffn.Down({ffn.groups}, nullptr).MakePlan(gpu)),
        scheduler{ffn.groups},
        activations(arena.Take<uint16_t>(ffn.groups.tokens * ffn.inner())) {
    scheduler.TakeList(plan, arena);
  }
};

template <typename Format>
Choice Choose(const ExpertFfn<Format>& ffn, const Gpu& gpu) {
  Arena arena;
  const FfnWorkspace workspace(ffn, gpu, arena);
  return {Choose(ffn.Down(workspace.scheduler, nullptr), gpu).kernel, arena.bytes()};
}

template <typename Format>
void RunOnCpu(const ExpertFfn<Format>& ffn) {
  const std::unique_ptr<uint16_t[]> activations(new uint16_t[ffn.groups.tokens * ffn.inner()]);
  memset(ffn.out, 0, ffn.groups.tokens * ffn.hidden() * SizeOf(ffn.down.dtype));
  RunOnCpu(ffn.UpGate({ffn.groups}, activations.get()));
  RunOnCpu(ffn.Down({ffn.groups}, activations.get()));
}

// Defined in ffn.cuh, and instantiated in a file for each format.
template <typename Format>
Status Launch(const ExpertFfn<Format>& ffn, const Queue& queue);

}  // namespace paddle_ext::moe
