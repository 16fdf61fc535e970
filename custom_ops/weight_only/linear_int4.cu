// The linear layer's GPU kernels for int4. Each format has its own file, so that they compile in
// parallel.
#include "quantized_gemm/launch.cuh"
#include "weight_only/reader.cuh"

namespace paddle_ext::quantized_gemm {

template Status Launch(const Kernel<weight_only::Int4>&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
