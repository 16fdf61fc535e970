// weight_only_linear_grad: x_grad[m, k] = out_grad[m, n] @ W^T, from the packed weight as it is.
//
// This is the quantized GEMM with its depth along n. The mma.sync and wgmma mainloops run it, with
// the transposing branch of the Decoder (decoder.cuh), so the float weight is never written. For
// many rows the planner has cuBLAS multiply dequantized panels instead. fp8_grad.h has the gradient
// on fp8 tensor cores.
#include "quantized_gemm/launch.cuh"
#include "weight_only/decoder.cuh"

namespace paddle_ext::quantized_gemm {

template Status LaunchGrad(const Kernel<weight_only::Int8>&, const Plan&, const Queue&);
template Status LaunchGrad(const Kernel<weight_only::Int4>&, const Plan&, const Queue&);
template Status LaunchGrad(const Kernel<weight_only::Asymmetric<8>>&, const Plan&, const Queue&);
template Status LaunchGrad(const Kernel<weight_only::Asymmetric<4>>&, const Plan&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
