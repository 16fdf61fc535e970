// The forward's GPU kernels for int8. Each format has its own file, so that they compile in
// parallel. The gradient's are in weight_only_linear_grad.cu.
#include "quantized_gemm/launch.cuh"
#include "weight_only/reader.cuh"

namespace paddle_ext::quantized_gemm {

extern template Status LaunchGrad(const Kernel<weight_only::Int8>&, const Plan&, const Queue&);
template Status Launch(const Kernel<weight_only::Int8>&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
