// The experts' GPU kernels for int2.
#include "moe/ffn.cuh"
#include "wintx/int2_reader.cuh"
#include "wintx/interleaved_decoder.cuh"

namespace paddle_ext::moe {

template Status Launch(const ExpertFfn<wintx::InterleavedInt2>&, const Queue&);

}  // namespace paddle_ext::moe

namespace paddle_ext::quantized_gemm {

template Status Launch(const Kernel<wintx::InterleavedInt2>&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
