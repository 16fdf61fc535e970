// The forward's GPU kernels for weights with zero points.
#include "quantized_gemm/launch.cuh"
#include "weight_only/reader.cuh"

namespace paddle_ext::quantized_gemm {

using weight_only::Asymmetric;

extern template Status LaunchGrad(const Kernel<Asymmetric<8>>&, const Plan&, const Queue&);
extern template Status LaunchGrad(const Kernel<Asymmetric<4>>&, const Plan&, const Queue&);
template Status Launch(const Kernel<Asymmetric<8>>&, const Queue&);
template Status Launch(const Kernel<Asymmetric<4>>&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
