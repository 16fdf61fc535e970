// Reads and dequantizes whole pieces (layout.h) of Paddle's int8 and int4 layout, for
// quantized_gemm/mainloop_direct.cuh: A = T((q - z) * scale).
#pragma once

#include "weight_only/decoder.cuh"

namespace paddle_ext::weight_only {

template <int kBits>
template <typename T, bool kZeroPoints>
class Format<kBits>::Reader {
  using L = Layout<kBits>;

 public:
  static constexpr int kPieceDepth = L::kPieceDepth;

  struct Piece {
    Integers<uint32_t, 4> codes;
    T scale;  // As it is stored. Converting it here would wait for the load.
    int zero_point;
  };

  // The channels of a row of tiles are one run of bytes. A thread prefetches the start of one such
  // run, or else one row of the scales and of the zero points.
  static DEVICE void Prefetch(const PackedWeight& weight, int first, unsigned channels,
                              unsigned bytes) {
    const unsigned runs = channels / L::kTileChannels, run_bytes = 2 * weight.k;
    const unsigned index = threadIdx.x;
    if (index < runs) {
      const uint8_t* run = weight.codes + int64_t{first / L::kTileChannels + index} * run_bytes;
      PrefetchBytes(run, min(run_bytes, bytes / runs / kTileBytes * kTileBytes));
    } else if (const unsigned row = blockDim.x - 1 - index; row <= weight.ScaleRow(weight.k - 1)) {
      PrefetchLine(static_cast<const T*>(weight.scale) + row * weight.n + first);
      if constexpr (kZeroPoints) PrefetchLine(weight.zero_point + row * weight.n + first);
    }
  }

  DEVICE Reader(const PackedWeight& weight, int channel)
      : codes_(weight.codes + L::PieceOffset(0, channel, weight.k)),
        scales_(static_cast<const T*>(weight.scale) + channel),
        zero_points_(kZeroPoints ? weight.zero_point + channel : nullptr),
        channel_bytes_(weight.k * kBits / 8),
        n_(weight.n),
        group_log2_(weight.group_log2()),
        has_fp16_scales_(weight.has_fp16_scales) {}

  DEVICE Piece Load(unsigned k, unsigned further) const {
    const unsigned along = k / kTileDepth * kTileBytes + k % kTileDepth / kPieceDepth * kPieceBytes;
    const uint64_t group = uint64_t{k >> group_log2_} * n_ + further;
    return {BitCast<Integers<uint32_t, 4>>(LoadOnce(codes_ + (further * channel_bytes_ + along))),
            scales_[group], kZeroPoints ? zero_points_[group] : 0};
  }

  DEVICE uint32_t Decode(const Piece& piece, int pair) const {
    const uint32_t codes = piece.codes.at[pair % 4] >> pair / 4 * kBits;
    const uint32_t scales = ScalePair(piece.scale);
    return kZeroPoints ? DecodePair<T, kBits>(codes, scales, AddendFor<T, kBits>(piece.zero_point))
                       : DecodePair<T, kBits>(codes, scales);
  }

 private:
  DEVICE uint32_t ScalePair(T stored) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const float exact = Widen(Half{stored.bits});
      const uint32_t rounded = NarrowPair<T>(exact, exact);
      return has_fp16_scales_ ? rounded : BothHalves(stored.bits);
    } else {
      return BothHalves(stored.bits);
    }
  }

  const uint8_t* codes_;
  const T* scales_;
  const int8_t* zero_points_;
  unsigned channel_bytes_, n_, group_log2_;
  bool has_fp16_scales_;
};

}  // namespace paddle_ext::weight_only
