// The gather and the scatter of permute.h on a GPU.
#include "common/launch.cuh"
#include "weight_only/permute.h"

namespace paddle_ext::weight_only {

Status Launch(const Permute& job, const Queue& queue) {
  return DispatchFloat(job.dtype, [&](auto type) {
    return LaunchForEach(job.threads(), queue, PermuteRows<decltype(type)>{job});
  });
}

}  // namespace paddle_ext::weight_only
