// Dequantizes Paddle's int8 and int4 layout in registers (see quantized_gemm/tile.cuh):
// A = T(q * scale).
//
// Both directions read the same bytes. Seen as eight 16-bit units, a piece (layout.h) is one
// channel's row of an 8 x 8 matrix, and the bit fields of unit u hold k = u, u + 8, and so on.
// ldmatrix then gives a lane two adjacent k of one channel, and ldmatrix.trans one k of two
// adjacent channels. Those are exactly the pairs that the forward's and the backward's fragments
// need.
#pragma once

#include "quantized_gemm/tile.cuh"
#include "weight_only/weight_only.h"

namespace paddle_ext::weight_only {

using quantized_gemm::Box;
using quantized_gemm::Corner;
using quantized_gemm::kChunk;
using quantized_gemm::Lane;
using quantized_gemm::Origin;
using quantized_gemm::View;

// T(q * scale) for the two codes in the low bits of each half of `codes`. A code is put in the
// mantissa of a power of two whose last place is worth one, and the surplus subtracted, exactly.
template <typename T, int kBits>
DEVICE uint32_t DecodePair(uint32_t codes, uint32_t scales) {
  using P = Pairs<T>;
  uint32_t biased, surplus;
  if constexpr (std::is_same_v<T, Half> || kBits == 4) {
    biased = MaskAndFlip(codes, BothHalves(Layout<kBits>::kMask), P::kIntegers);
    surplus = P::kSign | P::kIntegers | BothHalves(Layout<kBits>::kZero);
  } else {  // bf16 has room for seven bits. The eighth chooses between subtracting 256 and 128.
    biased = MaskAndFlip(codes, BothHalves(0x7f), P::kIntegers);
    surplus = MaskAndFlip(codes, BothHalves(0x80), P::kSign | P::kIntegers | BothHalves(0x80));
  }
  return P::Multiply(P::Add(biased, surplus), scales);
}

template <int kBits>
template <typename Tile>
class Format<kBits>::Decoder {
  using T = typename Tile::T;
  using L = Layout<kBits>;
  static constexpr int kTilesAcross = Tile::kChannels / L::kTileChannels;

 public:
  struct Packed {
    Box<kTileBytes, kTilesAcross, Tile::kGroups> codes[Tile::kSections];
    // Row 0 holds the scales for the stage's first k.
    Box<2 * Tile::kChannels, Tile::kGroups> scales[Tile::kSections];
  };

  // The codes of a stack lie as those of one wider matrix would.
  template <typename Copy>
  static HOST_DEVICE void ForEachBox(const PackedWeight& weight, const Origin& origin,
                                     Packed& packed, Copy copy) {
    const int64_t tiles = weight.k / kTileDepth;
    const int rows = weight.n / L::kTileChannels, scale_rows = weight.scale_rows();
    const View codes{weight.codes,       kTileBytes, weight.matrices * rows,
                     tiles * kTileBytes, tiles,      kTileBytes};
    const View scales{weight.scale, 2 * weight.n, weight.matrices * scale_rows};
    UNROLL
    for (int section = 0; section < Tile::kSections; ++section) {
      const int channel = origin.channel + section * (weight.n / Tile::kSections);
      copy(packed.codes[section], codes,
           Corner{0, origin.matrix * rows + channel / L::kTileChannels, origin.k / kTileDepth});
      copy(packed.scales[section], scales,
           Corner{2 * channel,
                  origin.matrix * scale_rows + static_cast<int>(weight.ScaleRow(origin.k))});
    }
  }

  DEVICE void Start(const PackedWeight&, const Origin&, unsigned first_row) {
    first_row_ = first_row;
  }

  DEVICE void Load(const PackedWeight& weight, const Origin& origin, const Packed& packed,
                   int chunk) {
    const unsigned lane = Lane::index(), depth = chunk * kChunk;
    // A stage either starts at a multiple of 128 along K, or holds only one chunk of K.
    const unsigned scale_row = weight.ScaleRow(Tile::kBackward ? first_row_ : depth);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Tile::kBackward) {
        const unsigned channel = depth + 32 * half;
        LoadMatrices(scales_ + 4 * half,
                     packed.scales[0].Address(scale_row, 2 * (channel + lane / 8 * 8)));
        LoadMatrices<true>(codes_ + 4 * half, PieceAddress(packed, 0, first_row_, channel + lane));
      } else {
        if (half < kBits / 4) {  // int8 has four pieces in a chunk, and int4 only two.
          const unsigned k = depth + (2 * half + lane / 16) * L::kPieceDepth, lower = lane / 8 % 2;
          LoadMatrices(codes_ + 4 * half,
                       PieceAddress(packed, Tile::SectionOf(lower), k,
                                    Tile::OffsetOf(first_row_, lower) + lane % 8));
        }
        const T scale = packed.scales[Tile::SectionOf(half)].template Read<T>(
            Tile::OffsetOf(first_row_, half) + Lane::row(), scale_row);
        // Past the end of K the codes are 0, which times a large scale could overflow to Inf.
        const bool inside = chunk == 0 || origin.k + depth < weight.k;
        scales_[half] = inside ? BothHalves(scale.bits) : 0;
      }
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i % 2, later = 2 * slice + i / 2;  // In octets of the rows and the depth.
      if constexpr (Tile::kBackward) {
        const unsigned octet = first_row_ % L::kPieceDepth / 8 + lower;
        a[i] = DecodePair<T, kBits>(codes_[later] >> octet * kBits, scales_[later]);
      } else {
        const uint32_t codes = codes_[later / L::kPieceOctets * 2 + lower];
        a[i] = DecodePair<T, kBits>(codes >> later % L::kPieceOctets * kBits, scales_[lower]);
      }
    }
  }

 private:
  static DEVICE uint32_t PieceAddress(const Packed& packed, unsigned section, unsigned k,
                                      unsigned channel) {
    const unsigned piece =
        (channel % L::kTileChannels * kTileDepth + k % kTileDepth) / L::kPieceDepth;
    return packed.codes[section].Address(channel / L::kTileChannels, piece * kPieceBytes) +
           k / kTileDepth * kTilesAcross * kTileBytes;
  }

  unsigned first_row_;
  uint32_t codes_[8], scales_[8];
};

}  // namespace paddle_ext::weight_only
