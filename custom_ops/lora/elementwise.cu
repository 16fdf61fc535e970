// The GPU's kernels for the elementwise jobs of lora.h, gating.h and pass.h.
#include "common/elementwise.cuh"
#include "lora/pass.h"

namespace paddle_ext {

template Status Launch(const Elementwise<lora::RoundAdapters>&, const Queue&);
template Status Launch(const Elementwise<lora::StoreAdapterGrad>&, const Queue&);
template Status Launch(const Elementwise<lora::Dropout>&, const Queue&);
template Status Launch(const Elementwise<lora::Gating>&, const Queue&);
template Status Launch(const Elementwise<lora::WeightGradParts>&, const Queue&);
template Status Launch(const Elementwise<lora::GatherRows>&, const Queue&);

}  // namespace paddle_ext
