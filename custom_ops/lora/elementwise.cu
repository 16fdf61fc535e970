// The GPU's kernels for the elementwise jobs of lora.h and gating.h.
#include "common/elementwise.cuh"
#include "lora/gating.h"
#include "lora/lora.h"

namespace paddle_ext {

template Status Launch(const Elementwise<lora::RoundAdapters>&, const Queue&);
template Status Launch(const Elementwise<lora::StoreAdapterGrad>&, const Queue&);
template Status Launch(const Elementwise<lora::Dropout>&, const Queue&);
template Status Launch(const Elementwise<lora::Gating>&, const Queue&);

}  // namespace paddle_ext
