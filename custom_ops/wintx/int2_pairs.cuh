// Dequantizes int2 weights two at a time, in packed 16-bit arithmetic that gives winx_unzip's
// values.
#pragma once

#include "common/tensor_core.cuh"
#include "wintx/decode.h"

namespace paddle_ext::wintx::int2_format {

// A column's map from a byte to its code: Code(), in four instructions.
//
// Read as a float, a byte is worth 2^-149 of itself, with no conversion. The map is scaled to suit,
// by powers of two that change no rounding while code_scale is below 2^72.
class Codebook {
 public:
  Codebook() = default;
  DEVICE Codebook(float code_scale, float code_zp)
      : scale_(code_scale * 0x1p56f), zp_(code_zp * 0x1p-93f) {}

  DEVICE uint32_t CodeOf(uint32_t byte) const {
    return __float2int_rd(__fmaf_rn(__fmaf_rn(__uint_as_float(byte), scale_, zp_), 0x1p93f, 0.5f));
  }

  // The byte's rows 2 and 3 in the low bits of the two halves, and rows 0 and 1 six bits higher.
  DEVICE uint32_t RowsOf(uint32_t byte) const {
    const uint32_t code = CodeOf(byte);
    return __byte_perm(code >> 3, code, 0x5410);
  }

 private:
  float scale_, zp_;
};

DEVICE uint32_t ByteOf(uint32_t word, unsigned index) {
  return __byte_perm(word, 0, 0x4440 | index);
}

// local * super for each half. That product does not fit T, and q times it must round only once.
// fp16 can hold q * local. bf16 cannot, so it gets the product as a rounded part and a remainder
// of three bits, which q can multiply exactly.
template <typename T>
struct Steps {
  using P = Pairs<T>;
  uint32_t first, second;

  // `locals` has a nibble at the bottom of each half.
  static DEVICE Steps Of(uint32_t locals, uint32_t supers) {
    const uint32_t local =
        P::Add(MaskAndFlip(locals, BothHalves(15), P::kIntegers), P::kSign | P::kIntegers);
    if constexpr (P::kHalf) return {local, supers};
    const uint32_t rounded = P::Multiply(local, supers);
    return {P::Fma(local, supers, rounded ^ P::kSign), rounded};
  }

  // Copies one half's step to both halves.
  DEVICE Steps Spread(int half) const {
    return {SpreadHalf(first, half), SpreadHalf(second, half)};
  }

  // The weights for the windows at the bottom of each half.
  DEVICE uint32_t Times(uint32_t windows) const {
    const uint32_t q = P::Add(MaskAndFlip(windows, BothHalves(63), P::kIntegers),
                              P::kSign | P::kIntegers | BothHalves(32));
    const uint32_t exact = P::Multiply(q, first);
    return P::kHalf ? P::Multiply(exact, second) : P::Fma(q, second, exact);
  }
};

}  // namespace paddle_ext::wintx::int2_format
