// The jobs of elementwise.h on a GPU, with one thread for each index.
#pragma once

#include "common/elementwise.h"
#include "common/launch.cuh"

namespace paddle_ext {

template <typename Job, typename T>
struct RunAs {
  Job job;
  DEVICE void operator()(int64_t index) const { job.template Run<T>(index); }
};

template <typename Job>
Status Launch(const Elementwise<Job>& each, const Queue& queue) {
  return DispatchFloat(each.job.dtype, [&](auto type) {
    return LaunchForEach(each.job.count(), queue, RunAs<Job, decltype(type)>{each.job});
  });
}

}  // namespace paddle_ext
