// Dequantizing the 2-bit formats on the CPU, a group at a time, in loops that the compiler
// vectorizes.
#include <vector>

#include "common/numbers.h"
#include "common/parallel.h"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {
namespace {

// Rounds to T, for a result in T or in float.
template <typename T>
void Put(float value, T* out) {
  *out = Narrow<T>(value);
}

template <typename T>
void Put(float value, float* out) {
  *out = Widen(Narrow<T>(value));
}

// `group` counts across the batch; `out` is that group's [64, columns].
template <typename T, typename Out>
void UnzipInt2(const WintxWeight& weight, int64_t group, Out* out) {
  using namespace int2_format;
  const int64_t n = weight.columns, stride = weight.stride, entry = group / weight.groups;
  const int64_t nibble = weight.Nibble(entry, group);
  const T* super = static_cast<const T*>(weight.super_scale) + entry * n;
  const float *code_scale = weight.code_scale + entry * n, *code_zp = weight.code_zp + entry * n;
  const uint8_t* local = weight.local_scale + nibble / 2 * stride;
  std::vector<float> step(n);
  for (int64_t i = 0; i < n; ++i) step[i] = LocalScale(local[i], nibble) * Widen(super[i]);

  constexpr int kPackedRows = PackedRowsPerGroup(WintxFormat::kInt2);
  const uint8_t* packed = static_cast<const uint8_t*>(weight.zipped) + group * kPackedRows * stride;
  std::vector<uint32_t> codes(n);
  for (int p = 0; p < kPackedRows; ++p, packed += stride) {
    for (int64_t i = 0; i < n; ++i) codes[i] = Code(packed[i], code_scale[i], code_zp[i]);
    for (int row = 0; row < 4; ++row, out += n) {
      for (int64_t i = 0; i < n; ++i) Put<T>(Level(codes[i], row) * step[i], out + i);
    }
  }
}

template <typename T, typename Out>
void UnzipInt25(const WintxWeight& weight, int64_t group, Out* out) {
  using namespace int25_format;
  const int64_t n = weight.columns, stride = weight.stride;
  const T* super = static_cast<const T*>(weight.super_scale) + group / weight.groups * n;
  const uint16_t* packed = static_cast<const uint16_t*>(weight.zipped) +
                           group * PackedRowsPerGroup(WintxFormat::kInt25) * stride;
  std::vector<float> step(n);
  for (int64_t i = 0; i < n; ++i)
    step[i] = LocalScale(packed[kScaleWord * stride + i]) * Widen(super[i]);

  for (int row = 0; row < kWintxGroup; ++row, out += n) {
    const uint16_t* words = packed + row / kRowsPerWord * stride;
    for (int64_t i = 0; i < n; ++i) Put<T>(Level(words[i], row % kRowsPerWord) * step[i], out + i);
  }
}

template <typename T, typename Out>
void Unzip(const WintxWeight& weight, Out* out) {
  const int64_t group_size = kWintxGroup * weight.columns;
  const auto decode = weight.format == WintxFormat::kInt2 ? UnzipInt2<T, Out> : UnzipInt25<T, Out>;
  ParallelForEach(weight.batch * weight.groups, group_size,
                  [&](int64_t group) { decode(weight, group, out + group * group_size); });
}

// Writes a panel of one matrix as [n, k], with the rows in their true order.
template <typename T>
void DequantizeInterleaved(const WintxWeight& weight, int64_t matrix, const Panel& panel,
                           float* out) {
  using namespace int2_format;
  const int64_t first_group = panel.first_k / kWintxGroup;
  for (int64_t n = panel.first_n; n < panel.first_n + panel.n; ++n) {
    const int64_t column = matrix * weight.columns + n;
    const float super = Widen(static_cast<const T*>(weight.super_scale)[column]);
    for (int64_t group = first_group; group < first_group + panel.k / kWintxGroup;
         ++group, out += kWintxGroup) {
      const uint8_t* bytes = static_cast<const uint8_t*>(weight.zipped) +
                             ((column / 8 * weight.groups + group) * 8 + column % 8) * 16;
      const int64_t nibble = matrix * weight.nibble_stride + group;
      const float step =
          LocalScale(weight.local_scale[nibble / 2 * weight.columns + n], nibble) * super;
      uint32_t codes[16];
      for (int p = 0; p < 16; ++p)
        codes[p] = Code(bytes[p], weight.code_scale[column], weight.code_zp[column]);
      for (int row = 0; row < 4; ++row) {
        float values[16];
        for (int p = 0; p < 16; ++p) values[p] = Widen(Narrow<T>(Level(codes[p], row) * step));
        for (int p = 0; p < 16; ++p)
          out[p % 4 * 16 + row / 2 * 8 + p / 4 * 2 + row % 2] = values[p];
      }
    }
  }
}

}  // namespace

void RunOnCpu(const WinxUnzip& unzip) {
  DispatchHalf(unzip.dtype, [&](auto type) {
    using T = decltype(type);
    Unzip<T>(unzip, static_cast<T*>(unzip.out));
  });
}

Operand PlainLayout::DequantizeOnCpu(int64_t matrix, const Panel& panel, float* out) const {
  DispatchHalf(dtype, [&](auto type) { Unzip<decltype(type)>(Block(panel, matrix), out); });
  return {out, panel.n};
}

Operand InterleavedInt2::DequantizeOnCpu(int64_t matrix, const Panel& panel, float* out) const {
  DispatchHalf(
      dtype, [&](auto type) { DequantizeInterleaved<decltype(type)>(*this, matrix, panel, out); });
  return {out, panel.k, true};
}

}  // namespace paddle_ext::wintx
