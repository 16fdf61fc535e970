// gptq.h on the CPU. Vectors run along the candidates in the search, and the columns in a block.
#include "calibration/gptq.h"
#include "common/parallel.h"

namespace paddle_ext::calibration {

void RunOnCpu(const SearchScales& job) {
  ParallelForEach(job.count(), job.group_rows * job.kScales, job);
}

void RunOnCpu(const RoundBlock& job) {
  constexpr int kLanes = 32;
  ParallelForEach(CeilDiv(job.n, kLanes), kLanes * job.kRows * job.kRows / 8, [&](int64_t index) {
    job.Run<kLanes>(index * kLanes, Min(kLanes, job.n - index * kLanes));
  });
}

}  // namespace paddle_ext::calibration
