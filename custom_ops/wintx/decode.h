// The arithmetic of the 2-bit formats, to the bit, for the host and the device.
#pragma once

#include <cmath>

#include "common/base.h"

namespace paddle_ext::wintx {

// float((bits >> shift) % 2^kBits - less), with no conversion instruction: the field is masked in
// place into the mantissa of a float in which the field's lowest bit is worth 1.
template <int kBits>
HOST_DEVICE float Field(uint32_t bits, int shift, int less = 0) {
  const uint32_t base = (127u + 23 - shift) << 23;
  const float biased = BitCast<float>((bits & ((1u << kBits) - 1) << shift) | base);
  return biased - (BitCast<float>(base) + less);
}

namespace int2_format {

// A byte indexes a column's evenly spaced codes. The product is fused, and halves round up.
HOST_DEVICE uint32_t Code(uint8_t byte, float code_scale, float code_zp) {
#ifdef __CUDA_ARCH__
  return __float2int_rd(__fadd_rn(__fmaf_rn(byte, code_scale, code_zp), 0.5f));
#else
  // As the GPU converts: saturating, and NaN to zero.
  const float code = std::floor(std::fma(static_cast<float>(byte), code_scale, code_zp) + 0.5f);
  if (code != code) return 0;
  return code >= 0x1p31f ? INT32_MAX : code < -0x1p31f ? INT32_MIN : static_cast<int32_t>(code);
#endif
}

// A code holds four rows, in overlapping 6-bit windows.
HOST_DEVICE constexpr int Shift(int row) { return 9 - 3 * row; }
HOST_DEVICE float Level(uint32_t code, int row) { return Field<6>(code, Shift(row), 32); }

HOST_DEVICE int LocalScale(uint8_t byte, int64_t nibble) {
  return byte >> (nibble % 2 == 0 ? 4 : 0) & 15;
}

}  // namespace int2_format

namespace int25_format {

inline constexpr int kRowsPerWord = 7, kScaleWord = 9, kScaleBits = 13;

// A word holds seven rows in overlapping 3-bit windows, at bits 13, 11, 9, 6, 4, 2 and 0.
HOST_DEVICE constexpr int Shift(int row) { return (row < 3 ? 13 : 12) - 2 * row; }
HOST_DEVICE float Level(uint16_t word, int row) { return Field<3>(word, Shift(row), 4); }

// The last word of a group holds row 63, and the scale below it.
HOST_DEVICE int LocalScale(uint16_t word) { return word & ((1 << kScaleBits) - 1); }

}  // namespace int25_format

}  // namespace paddle_ext::wintx
