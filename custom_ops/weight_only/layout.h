// Paddle's packed layouts for int8 and int4 weights. docs/formats.md draws them.
//
// A value q is stored as the unsigned code q + 2^(bits - 1). From arch 75 on, a 128-byte tile holds
// 64 values of k for 2 (int8) or 4 (int4) adjacent channels, and tiles run along k first. Each
// 16-byte piece of a tile belongs to one channel, and its word w holds the pairs
// (2w, 2w + 1) + 8 * octet: the first of a pair in the low half, the octets in ascending bits.
#pragma once

#include "common/numbers.h"

namespace paddle_ext::weight_only {

inline constexpr int kTileDepth = 64, kTileBytes = 128, kPieceBytes = 16, kLeastGroup = 32;

// The weight W[k, n] is (q(k, n) - z) * scale, rounded to `dtype`, where z and the scale are those
// at [k / group_size, n]. In a stack, the codes and the scales of one matrix follow those of the
// one before.
struct PackedWeight {
  Dtype dtype;
  int bits;
  int group_size;        // 32, 64 or 128; or -1 for one scale a channel.
  bool has_fp16_scales;  // Although `dtype` is bf16. Only reader.cuh takes such a weight.
  int64_t k, n;
  uint8_t* codes;
  void* scale;
  int64_t matrices = 1;
  const int8_t* zero_point = nullptr;  // Shaped like the scale. Without it, z is 0.

  // With one scale a channel, this shifts any 32-bit k to 0.
  HOST_DEVICE int group_log2() const { return group_size < 0 ? 31 : 5 + (group_size >> 6); }
  HOST_DEVICE int64_t ScaleRow(int64_t depth) const {
    return group_size < 0 ? 0 : depth >> group_log2();
  }
  HOST_DEVICE int64_t scale_rows() const { return group_size < 0 ? 1 : CeilDiv(k, group_size); }
  HOST_DEVICE int64_t bytes() const { return k * n * bits / 8; }

  void SetScales(const void* data) { scale = const_cast<void*>(data); }
  void SetMatrices(int64_t count) { matrices = count; }

  PackedWeight Matrix(int64_t index) const {
    return {dtype,
            bits,
            group_size,
            has_fp16_scales,
            k,
            n,
            codes + index * bytes(),
            Advance(scale, index * scale_rows() * n, dtype),
            1,
            zero_point ? zero_point + index * scale_rows() * n : nullptr};
  }
};

template <int kBits>
struct Layout {
  static constexpr int kTileChannels = kTileBytes * 8 / kBits / kTileDepth;
  static constexpr int kPieceDepth = kPieceBytes * 8 / kBits, kPieceOctets = kPieceDepth / 8;
  static constexpr int kZero = 1 << (kBits - 1), kMask = (1 << kBits) - 1;

  // The byte offset of the piece that holds (k, n), in a weight of `depth` rows.
  static HOST_DEVICE int64_t PieceOffset(uint64_t k, uint64_t n, int64_t depth) {
    const int64_t tile = n / kTileChannels * (depth / kTileDepth) + k / kTileDepth;
    return tile * kTileBytes + n % kTileChannels * (kTileBytes / kTileChannels) +
           k % kTileDepth / kPieceDepth * kPieceBytes;
  }

  // q - z for the i-th k of a piece.
  static HOST_DEVICE float Level(const uint32_t* piece, int i, int z = 0) {
    const uint32_t code = piece[i % 8 / 2] >> (i % 2 * 16 + i / 8 * kBits) & kMask;
    return BitCast<float>(code | 0x4b000000u) - (0x1p23f + (kZero + z));
  }
};

template <typename Body>
auto DispatchPacked(const PackedWeight& weight, Body body) {
  return DispatchHalf(weight.dtype, [&](auto type) {
    return weight.bits == 8 ? body(type, std::integral_constant<int, 8>{})
                            : body(type, std::integral_constant<int, 4>{});
  });
}

}  // namespace paddle_ext::weight_only
