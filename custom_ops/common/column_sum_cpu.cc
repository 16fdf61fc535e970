#include "common/column_sum.h"
#include "common/numbers.h"
#include "common/parallel.h"

namespace paddle_ext {

void RunOnCpu(const ColumnSum& sum) {
  constexpr int64_t kTile = 256;
  DispatchFloat(sum.dtype, [&](auto type) {
    using T = decltype(type);
    ParallelForEach(CeilDiv(sum.width, kTile), sum.rows * kTile, [&](int64_t tile) {
      const int64_t first = tile * kTile, columns = Min(kTile, sum.width - first);
      double totals[kTile] = {};
      for (int64_t row = 0; row < sum.rows; ++row) {
        const T* values = static_cast<const T*>(sum.matrix) + row * sum.width + first;
        for (int64_t i = 0; i < columns; ++i) totals[i] += Widen(values[i]);
      }
      for (int64_t i = 0; i < columns; ++i) {
        if (sum.accumulate) totals[i] += LoadAs<Acc<T>>(sum.out_dtype, sum.out, first + i);
        StoreAs<Acc<T>>(sum.out_dtype, sum.out, first + i, totals[i]);
      }
    });
  });
}

}  // namespace paddle_ext
