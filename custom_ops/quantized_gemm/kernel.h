// A quantized GEMM (problem.h), put together from three parts that know nothing of each other:
//
//   Format      how the weight's bits become numbers
//   Scheduler   which tokens meet which matrix (schedulers.h)
//   Epilogue    what becomes of the sums (epilogues.h)
//
// A format is a struct that points to a packed weight, or to a stack of them. It has:
//
//   dtype, sizes()                          the dtype that it dequantizes to, and its WeightSizes
//   kStacks                                 whether its Decoder can pick a matrix from a stack
//   Cost(backward)                          a constexpr FormatCost, for the planner
//   DequantizeOnCpu(matrix, panel, out)     writes a panel in fp32, with each value rounded to the
//                                           GEMM's dtype, and returns an Operand for it
//   LaunchDequantize(panel, out, &operand, queue)
//                                           the same on a GPU, in the GEMM's dtype. Only a Dense
//                                           scheduler needs it.
//   template <typename Tile> class Decoder  dequantizes in registers (tile.cuh)
//
// Panels start on a multiple of 64.
#pragma once

#include <functional>

#include "quantized_gemm/epilogues.h"
#include "quantized_gemm/schedulers.h"

namespace paddle_ext::quantized_gemm {

template <typename Format_, typename Scheduler_ = Dense, typename Epilogue_ = AddBias>
struct Kernel : Problem {
  using Format = Format_;
  using Scheduler = Scheduler_;
  using Epilogue = Epilogue_;

  // cuBLAS multiplies by one matrix, and has the bias as its own epilogue.
  static constexpr bool kSuitsCublas =
      std::is_same_v<Scheduler, Dense> && std::is_same_v<Epilogue, AddBias>;
  static_assert(std::is_same_v<Scheduler, Dense> || Format::kStacks);

  Format weight;
  Scheduler scheduler;
  Epilogue epilogue;

  Plan MakePlan(const Gpu& gpu) const {
    return scheduler.MakePlan(*this, Format::Cost(backward), !kSuitsCublas, gpu);
  }
};

template <typename... Parts>
Choice Choose(const Kernel<Parts...>& kernel, const Gpu& gpu) {
  return Choose(kernel, kernel.MakePlan(gpu), gpu);
}

// Defined in launch.cuh. A .cu file instantiates it for each combination that an op uses.
template <typename Format, typename Scheduler, typename Epilogue>
Status Launch(const Kernel<Format, Scheduler, Epilogue>& kernel, const Queue& queue);

// One matrix, in mainloop_cpu.cc.
template <typename Epilogue>
void MultiplyOnCpu(const Problem& problem, int64_t matrix, const Epilogue& epilogue,
                   const std::function<Operand(const Panel&, float*)>& dequantize);

template <typename Format, typename Scheduler, typename Epilogue>
void RunOnCpu(const Kernel<Format, Scheduler, Epilogue>& kernel) {
  kernel.scheduler.ForEachMatrix(kernel, [&](int64_t matrix, int64_t first, int64_t tokens) {
    Problem part = kernel;
    part.m = tokens;
    part.in = Advance(kernel.in, first * kernel.depth, kernel.dtype);
    part.out = Advance(kernel.out, first * (kernel.width / Epilogue::kSums), kernel.dtype);
    MultiplyOnCpu(part, matrix, kernel.epilogue, [&](const Panel& panel, float* out) {
      return kernel.weight.DequantizeOnCpu(matrix, panel, out);
    });
  });
}

}  // namespace paddle_ext::quantized_gemm
