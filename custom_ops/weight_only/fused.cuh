// Paddle's int8 and int4 layout as a format of the fused kernels (fused/tile.cuh).
//
// Both directions read the same bytes: seen as 16-bit units, a piece (layout.h) is one channel's
// row of an 8 x 8 matrix whose unit u holds k = u, u + 8, ... in its fields. ldmatrix then hands a
// lane two adjacent k of one channel, and ldmatrix.trans one k of two adjacent channels, which are
// exactly the pairs that the two fragments need.
#pragma once

#include "fused/launch.cuh"
#include "weight_only/weight_only.h"

namespace paddle_ext {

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

template <int kBits, typename Tile>
class WeightOnly : public Tile {
  using L = Layout<kBits>;
  static constexpr int kTilesAcross = Tile::kChannels / L::kTileChannels;

 public:
  using T = typename Tile::T;
  using Gemm = WeightOnlyGemm;

  struct Packed {
    Box<kTileBytes, kTilesAcross, Tile::kGroups> codes;
    Box<2 * Tile::kChannels, Tile::kGroups> scales;  // From the row for the stage's first k on.
  };

  template <typename Copy>
  static HOST_DEVICE void ForEachBox(const Gemm& gemm, const Part& part, int step, Packed& packed,
                                     Copy copy) {
    const PackedWeight& weight = gemm.weight;
    const int k = Tile::FirstK(part, step), channel = Tile::FirstChannel(part, step);
    const int64_t tiles = weight.k / kTileDepth;
    copy(packed.codes,
         View{weight.codes, kTileBytes, weight.n / L::kTileChannels, tiles * kTileBytes, tiles,
              kTileBytes},
         Corner{0, channel / L::kTileChannels, k / kTileDepth});
    copy(packed.scales, View{weight.scale, 2 * weight.n, weight.scale_rows()},
         Corner{2 * channel, static_cast<int>(weight.ScaleRow(k))});
  }

  DEVICE void Start(const Gemm&, const Part&, unsigned column) { column_ = column; }

  DEVICE void Load(const Gemm& gemm, const Part& part, int step, const Packed& packed, int chunk) {
    const unsigned lane = Lane::index(), depth = chunk * kChunk;
    // Stages start on a multiple of 128, or else hold a single tile along k.
    const unsigned row = gemm.weight.ScaleRow(Tile::kBackward ? column_ : depth);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Tile::kBackward) {
        const unsigned channel = depth + 32 * half;
        LoadMatrices(scales_ + 4 * half, packed.scales.Address(row, 2 * (channel + lane / 8 * 8)));
        LoadMatrices<true>(codes_ + 4 * half, PieceAddress(packed, column_, channel + lane));
      } else {
        if (half < kBits / 4) {
          const unsigned k = depth + (2 * half + lane / 16) * L::kPieceDepth;
          LoadMatrices(codes_ + 4 * half, PieceAddress(packed, k, column_ + lane % 16));
        }
        // Past the end, code 0 must not overflow to Inf.
        const T scale = packed.scales.template Read<T>(column_ + 8 * half + Lane::row(), row);
        const bool inside = chunk == 0 || Tile::FirstK(part, step) + depth < gemm.depth;
        scales_[half] = inside ? BothHalves(scale.bits) : 0;
      }
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i % 2, later = 2 * slice + i / 2;  // In octets of the rows and the depth.
      if constexpr (Tile::kBackward) {
        const unsigned octet = column_ % L::kPieceDepth / 8 + lower;
        a[i] = DecodePair<T, kBits>(codes_[later] >> octet * kBits, scales_[later]);
      } else {
        const uint32_t codes = codes_[later / L::kPieceOctets * 2 + lower];
        a[i] = DecodePair<T, kBits>(codes >> later % L::kPieceOctets * kBits, scales_[lower]);
      }
    }
  }

 private:
  static DEVICE uint32_t PieceAddress(const Packed& packed, unsigned k, unsigned channel) {
    const unsigned piece =
        (channel % L::kTileChannels * kTileDepth + k % kTileDepth) / L::kPieceDepth;
    return packed.codes.Address(channel / L::kTileChannels, piece * kPieceBytes) +
           k / kTileDepth * kTilesAcross * kTileBytes;
  }

  unsigned column_;
  uint32_t codes_[8], scales_[8];
};

template <int kBits>
struct WeightOnlyOf {
  template <typename Tile>
  using Format = WeightOnly<kBits, Tile>;
};

template <int kBits>
Status LaunchWeightOnly(const WeightOnlyGemm& gemm, const ProductPlan& plan, const Queue& queue) {
  return gemm.backward
             ? LaunchFused<WeightOnlyOf<kBits>::template Format, true>(gemm, plan, queue)
             : LaunchFused<WeightOnlyOf<kBits>::template Format, false>(gemm, plan, queue);
}

}  // namespace paddle_ext
