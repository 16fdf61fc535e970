#include <algorithm>

#include "common/convert.h"
#include "common/numbers.h"
#include "common/parallel.h"

namespace paddle_ext {

void RunOnCpu(const Convert& job) {
  const int64_t copied = Min(job.from.width, job.to.width);
  DispatchFloat(job.from.dtype, [&](auto from_type) {
    DispatchFloat(job.to.dtype, [&](auto to_type) {
      using From = decltype(from_type);
      using To = decltype(to_type);
      ParallelForEach(job.rows, job.to.width, [&](int64_t row) {
        const From* from = static_cast<const From*>(job.from.data) + row * job.from.width;
        To* to = static_cast<To*>(job.to.data) + row * job.to.width;
        std::transform(from, from + copied, to, [](From x) { return Narrow<To>(Widen(x)); });
        std::fill(to + copied, to + job.to.width, To{});
      });
    });
  });
}

}  // namespace paddle_ext
