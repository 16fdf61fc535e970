// The forward's GPU kernels for weights with zero points.
#include "quantized_gemm/launch.cuh"
#include "weight_only/reader.cuh"

namespace paddle_ext {

extern template Status quantized_gemm::LaunchGrad(const Kernel<weight_only::Asymmetric<4>>&,
                                                  const Plan&, const Queue&);
template Status quantized_gemm::Launch(const Kernel<weight_only::Asymmetric<4>>&, const Queue&);

Status weight_only::Launch(const AsymmetricInt8Kernel& kernel, const Queue& queue) {
  using namespace quantized_gemm;
  const Plan plan = PlanFor(kernel, queue.gpu);
  if (plan.mainloop == Mainloop::kDequantize) return LaunchCublas(kernel, queue);
  return LaunchMainloop<false, Mainloop::kDirect>(kernel, plan, queue);
}

}  // namespace paddle_ext
