// The mainloop for many tokens: dequantize a panel of the weight into the workspace, multiply it
// with cuBLAS, and go on to the next. Panels bound the workspace, whatever the size of the weight.
#pragma once

#include <utility>

#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {

template <typename Format>
Status LaunchCublas(const Kernel<Format>& kernel, const Queue& queue) {
  const void* bias = kernel.epilogue.bias;
  const bool has_update = kernel.epilogue.update.rank > 0;
  if (has_update) {  // It goes first, because the long GEMMs can hide their reads of `out`.
    Gemm update = kernel.epilogue.update.Into(kernel.dtype, kernel.m, kernel.width, kernel.out);
    update.bias = std::exchange(bias, nullptr);
    update.accumulate = kernel.epilogue.onto_out;
    RETURN_IF_ERROR(Launch(update, queue));
  }
  void* buffer = static_cast<char*>(queue.workspace) + kGemmWorkspaceBytes;
  const int64_t step = PanelWidth(kernel, queue.gpu);
  for (int64_t first = 0; first < kernel.width; first += step) {
    const int64_t count = Min(step, kernel.width - first);
    Operand panel;
    RETURN_IF_ERROR(
        kernel.weight.LaunchDequantize(kernel.PanelAt(first, count), buffer, &panel, queue));
    Gemm gemm{kernel.dtype,
              kernel.m,
              count,
              kernel.depth,
              Operand{kernel.in, kernel.depth},
              kernel.AsOperand(panel),
              Advance(kernel.out, first, kernel.dtype),
              kernel.width};
    gemm.accumulate = has_update || kernel.epilogue.onto_out;
    if (bias) gemm.bias = Advance(bias, first, kernel.dtype);
    RETURN_IF_ERROR(Launch(gemm, queue));
  }
  return {};
}

}  // namespace paddle_ext::quantized_gemm
