#include "common/parallel.h"
#include "lora/lora.h"

namespace paddle_ext::lora {

template <typename Job>
void RunOnCpu(const Elementwise<Job>& each) {
  DispatchFloat(each.job.dtype, [&](auto type) {
    ParallelForEach(each.job.count(), 4,
                    [&](int64_t index) { each.job.template Run<decltype(type)>(index); });
  });
}

template void RunOnCpu(const Elementwise<RoundAdapter>&);
template void RunOnCpu(const Elementwise<StoreAdapterGrad>&);
template void RunOnCpu(const Elementwise<Dropout>&);

}  // namespace paddle_ext::lora
