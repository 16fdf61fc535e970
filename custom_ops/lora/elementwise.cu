// The elementwise jobs of lora.h, with one thread for each index.
#include "common/launch.cuh"
#include "lora/lora.h"

namespace paddle_ext::lora {
namespace {

template <typename Job, typename T>
struct RunAs {
  Job job;
  DEVICE void operator()(int64_t index) const { job.template Run<T>(index); }
};

}  // namespace

template <typename Job>
Status Launch(const Elementwise<Job>& each, const Queue& queue) {
  return DispatchFloat(each.job.dtype, [&](auto type) {
    return LaunchForEach(each.job.count(), queue, RunAs<Job, decltype(type)>{each.job});
  });
}

template Status Launch(const Elementwise<RoundAdapter>&, const Queue&);
template Status Launch(const Elementwise<StoreAdapterGrad>&, const Queue&);
template Status Launch(const Elementwise<Dropout>&, const Queue&);

}  // namespace paddle_ext::lora
