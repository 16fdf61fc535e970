// The fused int4 kernels, in a file of their own so that they compile beside the others.
#include "weight_only/fused.cuh"

namespace paddle_ext {

template Status LaunchWeightOnly<4>(const WeightOnlyGemm&, const ProductPlan&, const Queue&);

}  // namespace paddle_ext
