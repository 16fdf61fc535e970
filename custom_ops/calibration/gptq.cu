// The search for scales and the rounding of a block (gptq.h), with a thread for each column.
#include "calibration/gptq.h"
#include "common/launch.cuh"

namespace paddle_ext::calibration {

Status Launch(const SearchScales& job, const Queue& queue) {
  return LaunchForEach(job.count(), queue, job);
}

// A column's rows follow each other, so small blocks spread the few warps over all the SMs.
Status Launch(const RoundBlock& job, const Queue& queue) {
  return LaunchKernel(ForEachKernel<RoundBlock>, {CeilDiv(job.n, kWarp), kWarp}, queue, job.n, job);
}

}  // namespace paddle_ext::calibration
