// A quantized GEMM (problem.h), put together from three parts that know nothing of each other:
//
//   Format      how the weight's bits become numbers
//   Scheduler   which tokens meet which matrix (schedulers.h)
//   Epilogue    what becomes of the sums (epilogues.h)
//
// A format is a struct that points to a packed weight, or to a stack of them. It has:
//
//   dtype, sizes()                          the dtype that it dequantizes to, and its WeightSizes
//   SetScales(data)                         points it at other scales, of `dtype`. Only a layer
//                                           needs it (linear_steps.h).
//   kStacks                                 whether its Decoder can pick a matrix from a stack
//   Cost(backward)                          a constexpr FormatCost, for the planner
//   DequantizeOnCpu(matrix, panel, out)     writes a panel in fp32, with each value rounded to the
//                                           GEMM's dtype, and returns an Operand for it
//   kDotsOnCpu                              whether it has the next member
//   DotOnCpu(matrix, panel, dots)           multiplies few tokens by a panel without storing it
//   LaunchDequantize(panel, out, &operand, queue)
//                                           DequantizeOnCpu on a GPU, in the GEMM's dtype. Only a
//                                           Dense scheduler needs it.
//   template <typename Tile> class Decoder  dequantizes in registers (tile.cuh)
//   template <typename T> class Reader      the same without shared memory (mainloop_direct.cuh),
//                                           if its FormatCost has a piece_depth
//   has_fp16_scales                         makes that Reader round fp16 scales to bf16
//
// Panels start on a multiple of 64.
#pragma once

#include <functional>

#include "quantized_gemm/epilogues.h"
#include "quantized_gemm/schedulers.h"

namespace paddle_ext::quantized_gemm {

template <typename Format_, typename Scheduler_ = Dense, typename Epilogue_ = LowRankUpdate>
struct Kernel : Problem {
  using Format = Format_;
  using Scheduler = Scheduler_;
  using Epilogue = Epilogue_;

  // cuBLAS multiplies by one matrix, and has the bias as its own epilogue.
  static constexpr bool kSuitsCublas =
      std::is_same_v<Scheduler, Dense> && std::is_same_v<Epilogue, LowRankUpdate>;
  static_assert(std::is_same_v<Scheduler, Dense> || Format::kStacks);

  Format weight;
  Scheduler scheduler;
  Epilogue epilogue;

  Plan MakePlan(const Gpu& gpu) const {
    Cublas cublas = Cublas::kCannot;
    if constexpr (kSuitsCublas) cublas = epilogue.update.rank ? Cublas::kAfterUpdate : Cublas::kCan;
    return scheduler.MakePlan(*this, Format::Cost(backward), cublas, gpu);
  }
};

// A format that lacks some mainloops overloads this.
template <typename... Parts>
Plan PlanFor(const Kernel<Parts...>& kernel, const Gpu& gpu) {
  return kernel.MakePlan(gpu);
}

template <typename... Parts>
Choice Choose(const Kernel<Parts...>& kernel, const Gpu& gpu) {
  return Choose(kernel, PlanFor(kernel, gpu), gpu);
}

// Defined in launch.cuh. A .cu file instantiates it for each combination that an op uses.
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
  int64_t index;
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
    CpuMatrix matrix{index};
    matrix.dequantize = [&](auto... rest) { return kernel.weight.DequantizeOnCpu(index, rest...); };
    if constexpr (Format::kDotsOnCpu) {
      matrix.dot = [&](auto... rest) { kernel.weight.DotOnCpu(index, rest...); };
    }
    MultiplyOnCpu(part, matrix, kernel.epilogue);
  });
}

}  // namespace paddle_ext::quantized_gemm
