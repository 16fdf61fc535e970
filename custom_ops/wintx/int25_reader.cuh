// Reads int2.5 weights for quantized_gemm/mainloop_direct.cuh, as levels.
//
// Lane (row, pair) has adjacent channels, and reads words 2 * pair and 2 * pair + 1 of their group.
// With a channel's two words in one register, a mask gives the same window of both. That makes
// seven pairs. The eighth is rows 56 + 2 * pair and the next, from the group's last two words,
// which every lane reads. The tokens are reordered to suit.
#pragma once

#include "quantized_gemm/tile.cuh"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

using namespace quantized_gemm;
using namespace int25_format;

inline constexpr int kWords = PackedRowsPerGroup(WintxFormat::kInt25);

template <typename Tile>
class Int25Reader {
  using T = typename Tile::T;
  using P = Pairs<T>;
  static constexpr int kRows = Tile::kWidth / 8;
  using Words = Integers<uint32_t, kRows / 2>;  // One for each row, two to a register.

 public:
  static constexpr int kStepDepth = kWintxGroup;
  static constexpr bool kLevels = true;

  struct Piece {
    Words own[2], last[2];
  };

  static DEVICE unsigned RowOf(int row) { return kRows * Lane::row() + row; }
  static constexpr int Offset(int) { return 0; }

  static DEVICE void Prefetch(const WintxWeight& weight, const Origin& origin, unsigned depth) {
    PrefetchColumn(static_cast<const T*>(weight.super_scale) + origin.channel, 1, 0);
    PrefetchColumn(static_cast<const uint16_t*>(weight.zipped) + origin.channel,
                   depth / kWintxGroup * kWords, weight.columns);
  }

  DEVICE Int25Reader(const WintxWeight& weight, const Origin& origin, unsigned k, unsigned stride)
      : supers_(static_cast<const T*>(weight.super_scale) + origin.channel + RowOf(0)),
        words_(static_cast<const uint16_t*>(weight.zipped) + origin.channel + RowOf(0) +
               k / kWintxGroup * kWords * weight.columns),
        n_(weight.columns),
        stride_(stride / kWintxGroup * kWords) {}

  DEVICE void Start() {}

  DEVICE Piece Next() {
    const auto load = [&](unsigned word) { return Words::Load(words_ + word * n_); };
    const Piece piece{{load(2 * Lane::pair()), load(2 * Lane::pair() + 1)},
                      {load(kScaleWord - 1), load(kScaleWord)}};
    words_ += uint64_t{stride_} * n_;
    return piece;
  }

  static DEVICE void LoadTokens(const T* in, int left, uint32_t* b) {
#pragma unroll
    for (int i = 0; i < kRowsPerWord; ++i) {
      LoadWordsIf<1>(left > 0, in + 2 * kRowsPerWord * Lane::pair() + 2 * i, b + i);
    }
    LoadWordsIf<1>(left > 0, in + 8 * kRowsPerWord + 2 * Lane::pair(), b + kRowsPerWord);
  }

  // Of the 14 values that meet the lane's own two words, pair i takes i and 7 + i.
  static DEVICE void Reorder(uint32_t* b) {
    uint32_t pairs[kRowsPerWord];
    memcpy(pairs, b, sizeof(pairs));
#pragma unroll
    for (int i = 0; i < kRowsPerWord; ++i) {
      b[i] = __byte_perm(pairs[i / 2], pairs[(kRowsPerWord + i) / 2], i % 2 ? 0x5432 : 0x7610);
    }
  }

  DEVICE uint32_t Decode(const Piece& piece, int row, int pair) const {
    const auto join = [&](uint32_t low, uint32_t high) {
      return __byte_perm(low, high, row % 2 ? 0x7632 : 0x5410);
    };
    if (pair < kRowsPerWord) {
      const int coarse = pair < 3 ? 9 : pair == 3 ? 6 : 0;
      return Levels(join(piece.own[0].at[row / 2], piece.own[1].at[row / 2]) >> coarse,
                    Shift(pair) - coarse);
    }
    const unsigned first = 2 * Lane::pair(), second = (first + 1) % kRowsPerWord;
    const uint32_t word = piece.last[0].at[row / 2],
                   next = second == 0 ? piece.last[1].at[row / 2] : word;
    return Levels(join(word >> Shift(first), next >> Shift(second)), 0);
  }

  DEVICE float LocalScale(const Piece& piece, int row) const {
    return Field<kScaleBits>(piece.last[1].at[row / 2] >> row % 2 * 16, 0);
  }

  DEVICE float SuperScale(int row) const { return Widen(supers_[row]); }

 private:
  // The levels of the windows at bit `shift`, which is at most 4, of each half. Masked into the
  // mantissa of 1024 or 128, a window is worth 2^shift of itself, and one exact FMA undoes that.
  static DEVICE uint32_t Levels(uint32_t words, int shift) {
    const uint32_t lower = BothHalves(shift << P::kMantissa), surplus = P::kIntegers - lower;
    return P::Fma(MaskAndFlip(words, BothHalves(7 << shift), P::kIntegers), P::kOne - lower,
                  P::kSign | (surplus + BothHalves(4 << shift)));
  }

  const T* supers_;
  const uint16_t* words_;
  unsigned n_, stride_;
};

}  // namespace paddle_ext::wintx
