// Dequantizes int8 and int4 weights in the CPU's vector registers: T((q - z) * scale), held in
// fp32.
#pragma once

#include <cmath>

#include "weight_only/layout.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Without AVX, g++ warns that it passes these vectors in another way. They never leave a file.
#pragma GCC diagnostic ignored "-Wpsabi"

#define ALWAYS_INLINE __attribute__((always_inline))

namespace paddle_ext::weight_only {

using Floats = float __attribute__((vector_size(32)));
using UnalignedFloats = float __attribute__((vector_size(32), aligned(4)));
using Ints = int32_t __attribute__((vector_size(32)));

// As eight 16-bit units a piece is in the order of k, with one octet in each bit field.
ALWAYS_INLINE inline Ints LoadUnits(const uint8_t* piece) {
#ifdef __AVX2__  // g++ does not find this instruction by itself.
  return Ints(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(piece))));
#else
  uint16_t __attribute__((vector_size(16))) units;
  memcpy(&units, piece, kPieceBytes);
  return __builtin_convertvector(units, Ints);
#endif
}

// Walks along one channel, 32 weights at a time.
template <typename T, int kBits>
class ChannelDecoder {
  using L = Layout<kBits>;
  static constexpr bool kHalf = std::is_same_v<T, Half>;

 public:
  ChannelDecoder(const PackedWeight& weight, int64_t n)
      : codes_(weight.codes + L::PieceOffset(0, n, weight.k)),
        scales_(static_cast<const T*>(weight.scale) + n),
        zero_points_(weight.zero_point ? weight.zero_point + n : nullptr),
        n_(weight.n),
        group_log2_(weight.group_size < 0 ? 62 : weight.group_log2()) {}

  T Scale(int64_t k) const { return scales_[(k >> group_log2_) * n_]; }
  int ZeroPoint(int64_t k) const {
    return zero_points_ ? zero_points_[(k >> group_log2_) * n_] : 0;
  }

  // Calls `use(octet, fields)` for each eight of the 32 codes from row k on. Each is left in its
  // bit field, and so is worth that field's place value times itself.
  template <typename Use>
  ALWAYS_INLINE void ForEachField(int64_t k, Use use) const {
    const uint8_t* first = codes_ + (k & -kTileDepth) * 2 + (k & kLeastGroup) * kBits / 8;
#pragma GCC unroll 4
    for (int octet = 0; octet < kLeastGroup / 8; ++octet) {
      const Ints units = LoadUnits(first + octet / L::kPieceOctets * kPieceBytes);
      use(octet, __builtin_convertvector(units & L::kMask << Shift(octet), Floats));
    }
  }

  // Whether none of the channel's weights can overflow, in T or on the way to it.
  bool IsModest(int64_t first_k, int64_t end_k) const {
    bool modest = true;
    for (int64_t row = first_k >> group_log2_; row <= (end_k - 1) >> group_log2_; ++row) {
      modest &= (scales_[row * n_].bits & 0x7fff) < Narrow<T>(kHalf ? 0x1p8f : 0x1p100f).bits;
    }
    return modest;
  }

  // Calls `use(octet, weights)` for each eight of the 32 weights from row k on.
  //
  // In a modest channel, two additions round a product p to T. With `shifted` = p * 2^(the bits
  // that T lacks), the sum shifted + p keeps just T's bits of p, and subtracting `shifted` leaves
  // those. Every product is exact, so it does not matter whether the compiler fuses
  // multiplications.
  template <bool kIsModest, typename Use>
  ALWAYS_INLINE void ForEachWeights(int64_t k, Use use) const {
    constexpr float kShift = kHalf ? 0x1p13f : 0x1p16f;
    const float scale = Widen(Scale(k)), zero = L::kZero + ZeroPoint(k);
    const Floats step = scale * kShift - Floats{}, offset = step * -zero;
    ForEachField(k, [&](int octet, Floats values) ALWAYS_INLINE {
      const float place = 1.0f / (1 << Shift(octet));
      if constexpr (kIsModest) {
        const Floats shifted = values * (step * place) + offset;
        values = shifted * (1 / kShift) + shifted - shifted;
      } else {
        float each[8];
        *reinterpret_cast<UnalignedFloats*>(each) = (values * place - zero) * scale;
        SIMD for (int i = 0; i < 8; ++i) each[i] = Widen(Narrow<T>(each[i]));
        values = *reinterpret_cast<UnalignedFloats*>(each);
      }
      use(octet, values);
    });
  }

 private:
  static constexpr int Shift(int octet) { return octet % L::kPieceOctets * kBits; }

  const uint8_t* codes_;
  const T* scales_;
  const int8_t* zero_points_;
  int64_t n_;
  int group_log2_;
};

}  // namespace paddle_ext::weight_only
