// to[r, c] = from[r, c] in another dtype, with zeros for the columns that `from` lacks.
//
// Both matrices are row-major. A thread writes N adjacent elements: 8 where both widths allow, and
// otherwise one. Matrices of equal width count as one long row.
#include "common/convert.h"
#include "common/launch.cuh"
#include "common/vector.cuh"

namespace paddle_ext {
namespace {

template <typename From, typename To, int N>
struct ConvertRun {
  Convert job;

  DEVICE void operator()(int64_t index) const {
    const int64_t first = index * N, row = job.rows == 1 ? 0 : first / job.to.width;
    const int64_t column = first - row * job.to.width;
    const From* from = static_cast<const From*>(job.from.data) + row * job.from.width + column;
    const auto values = column < job.from.width ? Vector<From, N>::Load(from) : Vector<From, N>{};
    Vector<To, N>::From([&](int i) {
      return values[i];
    }).Store(static_cast<To*>(job.to.data) + first);
  }
};

}  // namespace

Status Launch(const Convert& given, const Queue& queue) {
  Convert job = given;
  if (job.from.width == job.to.width) job.from.width = job.to.width *= job.rows, job.rows = 1;
  return DispatchFloat(job.from.dtype, [&](auto from_type) {
    return DispatchFloat(job.to.dtype, [&](auto to_type) {
      return DispatchVectorSize<Half>(job.from.width | job.to.width, [&](auto size) {
        return LaunchForEach(job.rows * job.to.width / size, queue,
                             ConvertRun<decltype(from_type), decltype(to_type), size()>{job});
      });
    });
  });
}

}  // namespace paddle_ext
