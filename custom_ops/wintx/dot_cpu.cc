// sums[m, n] = in[m, K] @ W for few tokens on the CPU, on a 2-bit weight in the plain layout.
//
// One group of up to 64 columns at a time is decoded into a block that stays in L1, and multiplied
// by every token. The loops run across the columns, and the compiler vectorizes them.
#include <algorithm>

#include "common/numbers.h"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {
namespace {

constexpr int kColumns = 64;

// The weights are levels[row][i] * local[i] * super_scale.
struct Group {
  alignas(32) float levels[kWintxGroup][kColumns], local[kColumns];
};

// The rows of a panel lie far apart, so each read prefetches the same row of the next group.
void DecodeInt2(const WintxWeight& weight, int64_t group, Group& out) {
  using namespace int2_format;
  constexpr int kRows = PackedRowsPerGroup(WintxFormat::kInt2);
  const int64_t n = weight.columns, stride = weight.stride, nibble = weight.Nibble(0, group);
  const uint8_t* local = weight.local_scale + nibble / 2 * stride;
  const uint8_t* packed = static_cast<const uint8_t*>(weight.zipped) + group * kRows * stride;
  const float *code_scale = weight.code_scale, *code_zp = weight.code_zp;
  for (int i = 0; i < n; ++i) out.local[i] = LocalScale(local[i], nibble);
  for (int p = 0; p < kRows; ++p, packed += stride) {
    for (const int64_t i : {int64_t{0}, n - 1}) __builtin_prefetch(packed + kRows * stride + i);
    SIMD for (int i = 0; i < n; ++i) {
      const uint32_t code = Code(packed[i], code_scale[i], code_zp[i]);
      for (int row = 0; row < 4; ++row) out.levels[4 * p + row][i] = Level(code, row);
    }
  }
}

void DecodeInt25(const WintxWeight& weight, int64_t group, Group& out) {
  using namespace int25_format;
  constexpr int kRows = PackedRowsPerGroup(WintxFormat::kInt25);
  const int64_t n = weight.columns, stride = weight.stride;
  const uint16_t* packed = static_cast<const uint16_t*>(weight.zipped) + group * kRows * stride;
  for (int i = 0; i < n; ++i) {
    const uint16_t last = packed[kScaleWord * stride + i];
    out.local[i] = LocalScale(last), out.levels[kWintxGroup - 1][i] = Level(last, 0);
  }
  for (int word = 0; word < kRows; ++word, packed += stride) {
    for (const int64_t i : {int64_t{0}, n / 2, n - 1})
      __builtin_prefetch(packed + kRows * stride + i);
    if (word == kScaleWord) break;
    SIMD for (int i = 0; i < n; ++i) {
      for (int row = 0; row < kRowsPerWord; ++row) {
        out.levels[kRowsPerWord * word + row][i] = Level(packed[i], row);
      }
    }
  }
}

template <typename T>
void Dot(const WintxWeight& weight, const Dots& dots, int64_t stride) {
  const int64_t n = weight.columns, depth = weight.groups * kWintxGroup;
  for (int64_t token = 0; token < dots.m; ++token) std::fill_n(dots.sums + token * stride, n, 0);
  Group group{};
  for (int64_t index = 0; index < weight.groups; ++index) {
    (weight.format == WintxFormat::kInt2 ? DecodeInt2 : DecodeInt25)(weight, index, group);
    float steps[kColumns] = {};
    for (int i = 0; i < n; ++i)
      steps[i] = group.local[i] * Widen(static_cast<const T*>(weight.super_scale)[i]);
    if (dots.rounds) {
      for (auto& row : group.levels) {
        SIMD for (int i = 0; i < kColumns; ++i) row[i] = Widen(Narrow<T>(row[i] * steps[i]));
      }
      std::fill_n(steps, kColumns, 1);
    }
    for (int64_t token = 0; token < dots.m; ++token) {
      const float* x = dots.in + token * depth + index * kWintxGroup;
      float acc[kColumns] = {};
      for (int row = 0; row < kWintxGroup; ++row) {
#pragma omp simd simdlen(8)
        for (int i = 0; i < kColumns; ++i) acc[i] += x[row] * group.levels[row][i];
      }
      for (int i = 0; i < n; ++i) dots.sums[token * stride + i] += acc[i] * steps[i];
    }
  }
}

}  // namespace

void PlainLayout::DotOnCpu(int64_t matrix, const Panel& panel, const Dots& dots) const {
  DispatchHalf(dtype, [&](auto type) { Dot<decltype(type)>(Block(panel, matrix), dots, panel.n); });
}

}  // namespace paddle_ext::wintx
