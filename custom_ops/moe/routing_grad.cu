// The GPU's kernels for the elementwise jobs of routing_grad.h.
#include "common/elementwise.cuh"
#include "moe/routing_grad.h"

namespace paddle_ext {

template Status Launch(const Elementwise<moe::LogitsGrad>&, const Queue&);
template Status Launch(const Elementwise<moe::CombineDots>&, const Queue&);
template Status Launch(const Elementwise<moe::SumParts>&, const Queue&);
template Status Launch(const Elementwise<moe::FindReaders>&, const Queue&);
template Status Launch(const Elementwise<moe::SortedGrad>&, const Queue&);

}  // namespace paddle_ext
