// Quantizing and repacking on the GPU: a thread for each scale, then one for each byte (pack.h).
#include "common/launch.cuh"
#include "weight_only/pack.h"

namespace paddle_ext::weight_only {

Status Launch(const WeightQuantize& job, const Queue& queue) {
  return DispatchHalf(job.weight.dtype, [&](auto type) {
    using T = decltype(type);
    RETURN_IF_ERROR(
        LaunchForEach(job.weight.scale_rows() * job.weight.n, queue, FindScale<T>{job}));
    return LaunchForEach(job.weight.bytes(), queue, QuantizeByte<T>{job});
  });
}

Status Launch(const ConvertArch70& job, const Queue& queue) {
  return LaunchForEach(job.weight.bytes(), queue, ConvertByte{job});
}

}  // namespace paddle_ext::weight_only
