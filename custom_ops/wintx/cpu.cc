// winx_unzip on the CPU. Threads share out the groups, and loops run along the columns.
#include <vector>

#include "common/numbers.h"
#include "common/parallel.h"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext {
namespace {

// `group` counts across the batch; `out` is that group's [64, columns].
template <typename T>
void UnzipInt2(const WintxWeight& weight, int64_t group, T* out) {
  using namespace int2_format;
  const int64_t n = weight.columns, entry = group / weight.groups;
  const int64_t nibble = entry * weight.nibble_stride + group % weight.groups;
  const T* super = static_cast<const T*>(weight.super_scale) + entry * n;
  const float *code_scale = weight.code_scale + entry * n, *code_zp = weight.code_zp + entry * n;
  const uint8_t* local = weight.local_scale + nibble / 2 * n;
  std::vector<float> step(n);
  for (int64_t i = 0; i < n; ++i) step[i] = LocalScale(local[i], nibble) * Widen(super[i]);

  constexpr int kPackedRows = PackedRowsPerGroup(WintxFormat::kInt2);
  const uint8_t* packed = static_cast<const uint8_t*>(weight.zipped) + group * kPackedRows * n;
  std::vector<uint32_t> codes(n);
  for (int p = 0; p < kPackedRows; ++p, packed += n) {
    for (int64_t i = 0; i < n; ++i) codes[i] = Code(packed[i], code_scale[i], code_zp[i]);
    for (int row = 0; row < 4; ++row, out += n) {
      for (int64_t i = 0; i < n; ++i) out[i] = Narrow<T>(Level(codes[i], row) * step[i]);
    }
  }
}

template <typename T>
void UnzipInt25(const WintxWeight& weight, int64_t group, T* out) {
  using namespace int25_format;
  const int64_t n = weight.columns;
  const T* super = static_cast<const T*>(weight.super_scale) + group / weight.groups * n;
  const uint16_t* packed = static_cast<const uint16_t*>(weight.zipped) +
                           group * PackedRowsPerGroup(WintxFormat::kInt25) * n;
  std::vector<float> step(n);
  for (int64_t i = 0; i < n; ++i)
    step[i] = LocalScale(packed[kScaleWord * n + i]) * Widen(super[i]);

  for (int row = 0; row < kWintxGroup; ++row, out += n) {
    const uint16_t* words = packed + row / kRowsPerWord * n;
    for (int64_t i = 0; i < n; ++i)
      out[i] = Narrow<T>(Level(words[i], row % kRowsPerWord) * step[i]);
  }
}

}  // namespace

void RunOnCpu(const WinxUnzip& unzip) {
  const int64_t group_size = kWintxGroup * unzip.columns;
  DispatchHalf(unzip.dtype, [&](auto type) {
    using T = decltype(type);
    const auto decode = unzip.format == WintxFormat::kInt2 ? UnzipInt2<T> : UnzipInt25<T>;
    ParallelForEach(unzip.batch * unzip.groups, group_size, [&](int64_t group) {
      decode(unzip, group, static_cast<T*>(unzip.out) + group * group_size);
    });
  });
}

}  // namespace paddle_ext
