// The experts' GPU kernels for int8.
#include "moe/ffn.cuh"
#include "weight_only/reader.cuh"

namespace paddle_ext::moe {

template Status Launch(const ExpertFfn<weight_only::Int8>&, const Queue&);

}  // namespace paddle_ext::moe
