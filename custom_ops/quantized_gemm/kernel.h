// A quantized GEMM (problem.h), put together from three parts that know nothing of each other:
//
//   Format      how the weight's bits become numbers
//   Scheduler   which tokens meet which matrix (schedulers.h)
//   Epilogue    what becomes of the sums (epilogues.h)
//
// A format is a struct that points to a packed weight, or to a stack of them. It has:
//
//   dtype, sizes()                          the dtype that it dequantizes to, and its WeightSizes
//   SetScales(data), SetMatrices(count)     point it at other scales, of `dtype`, and make it the
//                                           first of a stack. Only a layer needs them
//                                           (linear_steps.h).
//   kOnlyStacks                             whether it never serves a linear layer
//   Cost(backward)                          a constexpr FormatCost, for the planner
//   DequantizeOnCpu(matrix, panel, out)     writes a panel in fp32, with each value rounded to the
//                                           GEMM's dtype, and returns an Operand for it
//   kDotsOnCpu                              whether it has the next member
//   DotOnCpu(matrix, panel, dots)           multiplies few tokens by a panel without storing it
//   LaunchDequantize(panel, out, &operand, queue)
//                                           DequantizeOnCpu on a GPU, in the GEMM's dtype. Only a
//                                           linear layer needs it.
//   template <typename Tile> class Decoder  dequantizes in registers (tile.cuh)
//   template <typename Tile> class Reader   the same without shared memory (mainloop_direct.cuh),
//                                           if its FormatCost has a step_depth
//   has_fp16_scales                         makes a Reader without levels round fp16 scales to bf16
//
// Panels start on a multiple of 64.
#pragma once

#include <functional>

#include "quantized_gemm/epilogues.h"
#include "quantized_gemm/schedulers.h"

namespace paddle_ext::quantized_gemm {

template <typename Format>
using SchedulerFor = std::conditional_t<Format::kOnlyStacks, Grouped, DenseOrGrouped>;

template <typename Format_, typename Scheduler_ = SchedulerFor<Format_>,
          typename Epilogue_ = LowRankUpdate>
struct Kernel : Problem {
  using Format = Format_;
  using Scheduler = Scheduler_;
  using Epilogue = Epilogue_;

  // Such a kernel also has cuBLAS and every tile.
  static constexpr bool kServesLayers = std::is_same_v<Scheduler, DenseOrGrouped>;

  Format weight;
  Scheduler scheduler;
  Epilogue epilogue;

  // Experts that train do without the direct mainloop.
  static constexpr FormatCost Cost(bool backward) {
    FormatCost cost = Format::Cost(backward);
    if (backward || (!kServesLayers && kHasUpdate<Epilogue>)) cost.step_depth = 0;
    return cost;
  }

  Plan MakePlan(const Gpu& gpu) const {
    Cublas cublas = Cublas::kCannot;
    if constexpr (kServesLayers)
      cublas = epilogue.update.rank ? Cublas::kAfterUpdate : Cublas::kCan;
    return scheduler.MakePlan(*this, Cost(backward), cublas, gpu);
  }
};

template <typename... Parts>
Choice Choose(const Kernel<Parts...>& kernel, const Gpu& gpu) {
  const Plan plan = kernel.MakePlan(gpu);
  const Choice choice = Choose(kernel, plan, gpu);
  if (!kernel.scheduler.groups) return choice;
  Arena arena;
  Grouped().TakeList(plan, arena);
  return {choice.kernel, arena.bytes()};
}

// Defined in launch.cuh. A .cu file instantiates it for each combination that an op uses. A
// scheduler that has groups and no list yet gets one in the workspace.
template <typename Format, typename Scheduler, typename Epilogue>
Status Launch(const Kernel<Format, Scheduler, Epilogue>& kernel, const Queue& queue);

// sums[m, panel.n] = in[m, K] @ a panel of all K and at most 64 channels, in fp32. Unless it
// `rounds` the weights to the GEMM's dtype, a format may scale sums instead of weights.
struct Dots {
  const float* in;
  int64_t m;
  bool rounds;
  float* sums;
};

// One matrix of a format, as the CPU's mainloop sees it. `dot` is empty if the format has none.
struct CpuMatrix {
  int64_t index, first_token;
  bool is_expert;
  std::function<Operand(const Panel&, float*)> dequantize;
  std::function<void(const Panel&, const Dots&)> dot;
};

// Defined in mainloop_cpu.cc.
template <typename Epilogue>
void MultiplyOnCpu(const Problem& problem, const CpuMatrix& matrix, const Epilogue& epilogue);

template <typename Format, typename Scheduler, typename Epilogue>
void RunOnCpu(const Kernel<Format, Scheduler, Epilogue>& kernel) {
  kernel.scheduler.ForEachMatrix(kernel, [&](int64_t index, int64_t first, int64_t tokens) {
    Problem part = kernel;
    part.m = tokens;
    part.in = Advance(kernel.in, first * kernel.depth, kernel.dtype);
    part.out = Advance(kernel.out, first * (kernel.width / Epilogue::kSums), kernel.dtype);
    CpuMatrix matrix{index, first, bool(kernel.scheduler.groups)};
    matrix.dequantize = [&](auto... rest) { return kernel.weight.DequantizeOnCpu(index, rest...); };
    if constexpr (Format::kDotsOnCpu) {
      matrix.dot = [&](auto... rest) { kernel.weight.DotOnCpu(index, rest...); };
    }
    MultiplyOnCpu(part, matrix, kernel.epilogue);
  });
}

}  // namespace paddle_ext::quantized_gemm
