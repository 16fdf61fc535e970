// Dequantizes Paddle's int8 and int4 layout in registers (see quantized_gemm/tile.cuh):
// A = T((q - z) * scale).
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

// q for the two codes in the low bits of each half of `codes`. A code is put in the mantissa of a
// power of two whose last place is worth one, and the surplus subtracted, exactly.
template <typename T, int kBits>
DEVICE uint32_t LevelPair(uint32_t codes) {
  using P = Pairs<T>;
  uint32_t biased, surplus;
  if constexpr (std::is_same_v<T, Half> || kBits == 4) {
    biased = MaskAndFlip(codes, BothHalves(Layout<kBits>::kMask), P::kIntegers);
    surplus = P::kSign | P::kIntegers | BothHalves(Layout<kBits>::kZero);
  } else {  // bf16 has room for seven bits. The eighth chooses between subtracting 256 and 128.
    biased = MaskAndFlip(codes, BothHalves(0x7f), P::kIntegers);
    surplus = MaskAndFlip(codes, BothHalves(0x80), P::kSign | P::kIntegers | BothHalves(0x80));
  }
  return P::Add(biased, surplus);
}

// T(q * scale)
template <typename T, int kBits>
DEVICE uint32_t DecodePair(uint32_t codes, uint32_t scales) {
  return Pairs<T>::Multiply(LevelPair<T, kBits>(codes), scales);
}

// With a zero point z, the subtraction of the surplus also subtracts z. In fp16, the codes are
// lifted by this much more, so that the surplus has their exponent for any z.
inline constexpr uint32_t kLift = Pairs<Half>::kIntegers | BothHalves(256);

// What DecodePair adds for the zero point z: in both halves, or at least in the high one.
template <typename T, int kBits, bool kBoth = true>
DEVICE uint32_t AddendFor(int z) {
  if constexpr (std::is_same_v<T, Half>) {
    return (Pairs<T>::kSign | kLift) + BothHalves(Layout<kBits>::kZero) + BothHalves(z);
  } else {
    const int surplus = kBits == 4 ? 128 + Layout<kBits>::kZero : 0;
    const uint32_t bits = BitCast<uint32_t>(static_cast<float>(-surplus - z));
    return kBoth ? SpreadHalf(bits, 1) : bits;
  }
}

// T((q - z) * scale). Each half of `addends` is AddendFor that half's z.
template <typename T, int kBits>
DEVICE uint32_t DecodePair(uint32_t codes, uint32_t scales, uint32_t addends) {
  using P = Pairs<T>;
  constexpr uint32_t kMask = BothHalves(Layout<kBits>::kMask);
  uint32_t biased;
  if constexpr (std::is_same_v<T, Half>) {
    biased = MaskAndFlip(codes, kMask, kLift);
  } else if constexpr (kBits == 4) {
    biased = MaskAndFlip(codes, kMask, P::kIntegers);
  } else {
    biased = LevelPair<T, kBits>(codes);
  }
  return P::Multiply(P::Add(biased, addends), scales);
}

// `value` of the lane that has this Lane::row() and the caller's Lane::pair(). A segment mask of 3
// keeps the low bits of the caller's index, so the source is a constant and takes no register.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-shfl-sync
DEVICE uint32_t FromRow(uint32_t value, int row) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x031f, 0xffffffff;" : "+r"(value) : "r"(4 * row));
  return value;
}

template <int kBits>
template <typename Tile, bool kZeroPoints>
class Format<kBits>::Decoder {
  using T = typename Tile::T;
  using L = Layout<kBits>;
  static constexpr int kTilesAcross = Tile::kChannels / L::kTileChannels;
  static constexpr int kScaleRows = Tile::kGroups * kChunk / kLeastGroup;
  static_assert(!kZeroPoints || Tile::kSections == 1);

  struct Symmetric {
    Box<kTileBytes, kTilesAcross, Tile::kGroups> codes[Tile::kSections];
    // Row 0 holds the scales for the stage's first k.
    Box<2 * Tile::kChannels, kScaleRows> scales[Tile::kSections];
  };
  // The zero points' rows are planes, because a box of several rows of 128 bytes would be swizzled,
  // and so padded to 1 KiB.
  struct WithZeroPoints {
    decltype(Symmetric::codes) codes;
    decltype(Symmetric::scales) scales;
    Box<Tile::kChannels, 1, kScaleRows> zero_points;
  };

 public:
  struct Packed : std::conditional_t<kZeroPoints, WithZeroPoints, Symmetric> {
    // The codes of a stack lie as those of one wider matrix would.
    template <typename Copy>
    HOST_DEVICE void ForEachBox(const PackedWeight& weight, const Origin& origin, Copy copy) {
      const int64_t tiles = weight.k / kTileDepth;
      const int rows = weight.n / L::kTileChannels, scale_rows = weight.scale_rows();
      const View codes{weight.codes,       kTileBytes, weight.matrices * rows,
                       tiles * kTileBytes, tiles,      kTileBytes};
      const View scales{weight.scale, 2 * weight.n, weight.matrices * scale_rows};
      const int scale_row = origin.matrix * scale_rows + weight.ScaleRow(origin.k);
      UNROLL
      for (int section = 0; section < Tile::kSections; ++section) {
        const int channel = origin.channel + section * (weight.n / Tile::kSections);
        copy(this->codes[section], codes,
             Corner{0, origin.matrix * rows + channel / L::kTileChannels, origin.k / kTileDepth});
        copy(this->scales[section], scales, Corner{2 * channel, scale_row});
      }
      if constexpr (kZeroPoints) {
        copy(this->zero_points, View{weight.zero_point, weight.n, 1, weight.n, scales.rows},
             Corner{origin.channel, 0, scale_row});
      }
    }
  };

  DEVICE void Start(const PackedWeight&, const Origin&, unsigned first_row) {
    first_row_ = first_row;
  }

  // A stage either starts at a multiple of 128 along K, or holds only one chunk of K.
  DEVICE void Load(const PackedWeight& weight, const Origin& origin, const Packed& packed,
                   int chunk) {
    if constexpr (Tile::kBackward) {
      LoadBackward(packed, chunk * kChunk, first_row_ >> weight.group_log2());
    } else {
      // Past the end of K the codes are 0, which times a large scale could overflow to Inf.
      const bool inside = chunk == 0 || origin.k + chunk * kChunk < weight.k;
      LoadForward(packed, chunk * kChunk, weight.group_log2(), inside);
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
    const uint32_t addends[] = {Addends(slice, 0), Addends(slice, 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i % 2, later = 2 * slice + i / 2;  // In octets of the rows and the depth.
      if constexpr (Tile::kBackward) {
        const unsigned octet = first_row_ % L::kPieceDepth / 8 + lower;
        a[i] = Weights(codes_[later] >> octet * kBits, scales_[later], addends[i / 2]);
      } else {
        const uint32_t codes = codes_[later / L::kPieceOctets * 2 + lower];
        a[i] = Weights(codes >> later % L::kPieceOctets * kBits,
                       SpreadHalf(scales_[lower], slice / 2), addends[lower]);
      }
    }
  }

 private:
  // A chunk may have two groups. The rows that ldmatrix transposes point to them in turn, which
  // gives each lane both of its channel's scales in one register.
  DEVICE void LoadForward(const Packed& packed, unsigned depth, int group_log2, bool inside) {
    const unsigned lane = Lane::index(), lower = lane / 8 % 2;
    const unsigned section = Tile::SectionOf(lower), channel = Tile::OffsetOf(first_row_, lower);
    const unsigned scale_row = (depth + lane % 2 * kLeastGroup) >> group_log2;
#pragma unroll
    for (int half = 0; half < kBits / 4; ++half) {  // int8 has four pieces in a chunk.
      const unsigned k = depth + (2 * half + lane / 16) * L::kPieceDepth;
      LoadMatrices(codes_ + 4 * half, PieceAddress(packed, section, k, channel + lane % 8));
    }
    LoadTwoTransposed(scales_, packed.scales[section].Address(scale_row, 2 * channel));
    if (!inside) scales_[0] = scales_[1] = 0;
    if constexpr (kZeroPoints) {  // Each of a row's four lanes converts one, and they swap.
      const unsigned own = first_row_ + Lane::pair() / 2 * 8 + Lane::row();
      const uint32_t addend =
          AddendFor<T, kBits, false>(packed.zero_points.template Read<int8_t>(own, scale_row));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) addends_[pair] = __shfl_sync(~0u, addend, pair, 4);
    }
  }

  // A lane needs 16 of the chunk's 64 zero points. It converts only two, and gets the rest by
  // shuffles.
  DEVICE void LoadBackward(const Packed& packed, unsigned depth, unsigned scale_row) {
    const unsigned lane = Lane::index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned channel = depth + 32 * half;
      LoadMatrices(scales_ + 4 * half,
                   packed.scales[0].Address(scale_row, 2 * (channel + lane / 8 * 8)));
      LoadMatrices<true>(codes_ + 4 * half, PieceAddress(packed, 0, first_row_, channel + lane));
      if constexpr (kZeroPoints) {
        zero_points_[half] =
            packed.zero_points.template Read<int8_t>(depth + 2 * lane + half, scale_row);
      }
    }
  }

  // For one half of the fragment's rows in the forward, and of its depth in the backward.
  DEVICE uint32_t Addends(int slice, int half) const {
    if constexpr (!kZeroPoints) {
      return 0;
    } else if constexpr (Tile::kBackward) {
      const uint32_t own = __byte_perm(AddendFor<T, kBits, false>(zero_points_[0]),
                                       AddendFor<T, kBits, false>(zero_points_[1]), 0x7632);
      return FromRow(own, 2 * slice + half);
    } else {
      return SpreadHalf(addends_[2 * half + slice / 2], 1);
    }
  }

  static DEVICE uint32_t Weights(uint32_t codes, uint32_t scales, uint32_t addends) {
    return kZeroPoints ? DecodePair<T, kBits>(codes, scales, addends)
                       : DecodePair<T, kBits>(codes, scales);
  }

  static DEVICE uint32_t PieceAddress(const Packed& packed, unsigned section, unsigned k,
                                      unsigned channel) {
    const unsigned piece =
        (channel % L::kTileChannels * kTileDepth + k % kTileDepth) / L::kPieceDepth;
    return packed.codes[section].Address(channel / L::kTileChannels, piece * kPieceBytes) +
           k / kTileDepth * kTilesAcross * kTileBytes;
  }

  unsigned first_row_;
  uint32_t codes_[8], scales_[8], addends_[4];
  int zero_points_[2];
};

}  // namespace paddle_ext::weight_only
