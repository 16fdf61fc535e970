// The experts' GPU kernels for int4.
#include "moe/ffn.cuh"
#include "weight_only/reader.cuh"

namespace paddle_ext::moe {

template Status Launch(const ExpertFfn<weight_only::Int4>&, const Queue&);

}  // namespace paddle_ext::moe
