// Reads and dequantizes Paddle's int8 and int4 layout for quantized_gemm/mainloop_direct.cuh:
// A = T((q - z) * scale).
//
// In a step, lane (row, pair) reads one piece (layout.h), 16 bytes of adjacent k, from each of its
// channels, and the same k of its tokens.
//
//                 pair 0     pair 1     pair 2     pair 3
//     step s      piece 4s   4s + 1     4s + 2     4s + 3
#pragma once

#include "weight_only/decoder.cuh"

namespace paddle_ext::weight_only {

template <int kBits>
template <typename Tile, bool kZeroPoints>
class Format<kBits>::Reader {
  using T = typename Tile::T;
  using L = Layout<kBits>;
  static constexpr int kRows = Tile::kWidth / 8;

 public:
  static constexpr int kStepDepth = 4 * L::kPieceDepth;
  static constexpr bool kLevels = false;

  struct Piece {
    Integers<uint32_t, 4> codes[kRows];
    T scales[kRows];  // As they are stored. Converting them here would wait for the load.
    int zero_points[kRows];
  };

  static DEVICE unsigned RowOf(int row) { return 8 * row + Lane::row(); }

  // The channels of a row of tiles are one run of bytes.
  static DEVICE void Prefetch(const PackedWeight& weight, const Origin& origin, unsigned depth) {
    const unsigned groups = weight.ScaleRow(depth - 1) + 1;
    if (threadIdx.x < Tile::kWidth / L::kTileChannels) {
      const int channel = origin.channel + threadIdx.x * L::kTileChannels;
      PrefetchBytes(weight.codes + L::PieceOffset(0, channel, weight.k), 2 * depth);
    }
    PrefetchColumn(static_cast<const T*>(weight.scale) + origin.channel, groups, weight.n);
    if (kZeroPoints) PrefetchColumn(weight.zero_point + origin.channel, groups, weight.n);
  }

  DEVICE Reader(const PackedWeight& weight, const Origin& origin, int k, int stride)
      : weight_(weight), k_(k + Lane::pair() * L::kPieceDepth), stride_(stride) {
    const int64_t channel = origin.channel + Lane::row();
    // This is scale_rows(), without its division.
    const int64_t scale = origin.matrix * (weight.ScaleRow(weight.k - 1) + 1) * weight.n + channel;
    codes_ = weight.codes + L::PieceOffset(0, origin.matrix * weight.n + channel, weight.k);
    scales_ = static_cast<const T*>(weight.scale) + scale;
    zero_points_ = kZeroPoints ? weight.zero_point + scale : nullptr;
  }

  // A piece that lies past the end of K reads the last one again, and meets zeros.
  DEVICE Piece Next() {
    const unsigned depth = weight_.k, n = weight_.n, channel_bytes = depth * kBits / 8;
    const unsigned k = min(k_, depth - L::kPieceDepth);
    const unsigned along =
        k / kTileDepth * kTileBytes + k % kTileDepth / L::kPieceDepth * kPieceBytes;
    const uint64_t group = uint64_t{k >> weight_.group_log2()} * n;
    Piece piece;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const unsigned further = Tile::ChannelOf(row, n);
      const uint8_t* codes = codes_ + along + uint64_t{further} * channel_bytes;
      piece.codes[row] = BitCast<Integers<uint32_t, 4>>(LoadOnce(codes));
      piece.scales[row] = (scales_ + group)[further];
      if constexpr (kZeroPoints) piece.zero_points[row] = (zero_points_ + group)[further];
    }
    k_ += stride_;
    return piece;
  }

  static DEVICE void LoadTokens(const T* in, int left, uint32_t* b) {
    const int first = Lane::pair() * L::kPieceDepth;
    LoadWordsIf<L::kPieceDepth / 2>(first < left, in + first, b);
  }

  DEVICE uint32_t Decode(const Piece& piece, int row, int pair) const {
    const uint32_t codes = piece.codes[row].at[pair % 4] >> pair / 4 * kBits;
    const uint32_t scales = ScalePair(piece.scales[row]);
    if constexpr (!kZeroPoints) return DecodePair<T, kBits>(codes, scales);
    return DecodePair<T, kBits>(codes, scales, AddendFor<T, kBits>(piece.zero_points[row]));
  }

 private:
  DEVICE uint32_t ScalePair(T stored) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const float exact = Widen(Half{stored.bits});
      const uint32_t rounded = NarrowPair<T>(exact, exact);
      return weight_.has_fp16_scales ? rounded : BothHalves(stored.bits);
    } else {
      return BothHalves(stored.bits);
    }
  }

  const PackedWeight& weight_;
  unsigned k_, stride_;
  const uint8_t* codes_;
  const T* scales_;
  const int8_t* zero_points_;
};

}  // namespace paddle_ext::weight_only
