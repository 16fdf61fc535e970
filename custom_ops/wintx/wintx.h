// FastDeploy's 2-bit weight formats. docs/formats.md describes the bits.
#pragma once

#include "common/gpu.h"

namespace paddle_ext {

enum class WintxFormat { kInt2, kInt25 };

inline constexpr int kWintxGroup = 64;  // Rows of one column that share a scale.

HOST_DEVICE constexpr int PackedRowsPerGroup(WintxFormat format) {
  return format == WintxFormat::kInt2 ? 16 : 10;
}

// A stack of packed [groups * 64, columns] matrices. int2.5 has only `zipped` and `super_scale`.
struct WintxWeight {
  WintxFormat format;
  Dtype dtype;
  int64_t batch, groups, columns;
  // Entry b's nibbles in local_scale start at b * nibble_stride: `groups` when they run on across
  // the batch, or that rounded up to even when each entry starts a fresh byte.
  int64_t nibble_stride;
  const void* zipped;
  const uint8_t* local_scale;
  const float *code_scale, *code_zp;
  const void* super_scale;
};

struct WinxUnzip : WintxWeight {
  void* out;  // [batch, groups * 64, columns]
};

inline Choice Choose(const WinxUnzip& unzip, const Gpu&) {
  return {unzip.columns % 8 == 0 ? "unzip, 8 columns a thread" : "unzip, 1 column a thread"};
}

void RunOnCpu(const WinxUnzip& unzip);
Status Launch(const WinxUnzip& unzip, const Queue& queue);

}  // namespace paddle_ext
