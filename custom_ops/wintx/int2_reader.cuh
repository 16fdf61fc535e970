// Reads int2 weights for quantized_gemm/mainloop_direct.cuh, as levels.
//
// In either layout, a lane takes four bytes of each of its channels from a group. It expands two
// bytes at a time into the halves of one register, so that one mask gives the same window of both.
// The tokens are reordered to suit: pair p is row p % 4 of bytes p / 4 * 2 and the next.
#pragma once

#include "quantized_gemm/tile.cuh"
#include "wintx/int2_pairs.cuh"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

using namespace quantized_gemm;

// What the two layouts share. `Layout` has Further(row), which is how far a row's channel lies past
// the lane's first.
template <typename Tile, typename Layout>
class Int2Levels {
  using T = typename Tile::T;
  using P = Pairs<T>;

  // A window is masked into the mantissa of the power of two in which its lowest bit is worth 1.
  // That power is at most 128, since the sums lose as many bits as the offset is larger than a
  // level.
  static constexpr int Shift(int pair) { return int2_format::Shift(pair % 4); }
  static constexpr int Place(int pair) {
    return Clamp(Shift(pair), P::kMantissa - 7, P::kMantissa - 6);
  }
  static constexpr int Power(int pair) { return 1 << (P::kMantissa - Place(pair)); }

 public:
  static constexpr int kStepDepth = kWintxGroup, kRows = Tile::kWidth / 8;
  static constexpr bool kLevels = true;

  static constexpr int Offset(int pair) { return Power(pair) + 32; }

  DEVICE void Start() {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      books_[row] = {Of(weight_.code_scale, row), Of(weight_.code_zp, row)};
    }
  }

  // `b` has a token's values for rows 0 and 1, and then for rows 2 and 3, of each byte.
  static DEVICE void Reorder(uint32_t* b) {
    uint32_t by_byte[8];
    memcpy(by_byte, b, sizeof(by_byte));
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int first = pair / 4 * 4 + pair % 4 / 2;
      b[pair] = __byte_perm(by_byte[first], by_byte[first + 2], pair % 2 ? 0x7632 : 0x5410);
    }
  }

  DEVICE float SuperScale(int row) const {
    return Widen(Of(static_cast<const T*>(weight_.super_scale), row));
  }

 protected:
  // Two groups share each byte of local scales. A warp's groups are all even or all odd.
  DEVICE Int2Levels(const WintxWeight& weight, const Origin& origin, unsigned k, unsigned stride)
      : weight_(weight),
        first_(origin.matrix * weight.columns + origin.channel + Layout::RowOf(0)),
        locals_(weight.local_scale + origin.channel + Layout::RowOf(0) +
                (origin.matrix * (weight.nibble_stride / 2) + k / (2 * kWintxGroup)) *
                    weight.columns),
        stride_(stride),
        nibble_shift_(k / kWintxGroup % 2 ? 0 : 4) {}

  DEVICE unsigned n() const { return weight_.columns; }
  DEVICE void AdvanceLocals() { locals_ += uint64_t{stride_ / (2 * kWintxGroup)} * n(); }

  // dp4a picks a byte on the pipe of multiplications, which has less to do here than that of masks.
  static DEVICE uint32_t Byte(uint32_t word, int index, uint32_t plus = 0) {
    return __dp4a(word, 1u << 8 * index, plus);
  }

  DEVICE float Nibble(uint32_t word, int index) const {
    return __uint_as_float(Byte(word >> nibble_shift_ & 0x0f0f0f0f, index, 0x4b000000)) - 0x1p23f;
  }

  DEVICE uint32_t Levels(int row, uint32_t first, uint32_t second, int pair) const {
    const uint32_t codes =
        __byte_perm(books_[row].CodeOf(first), books_[row].CodeOf(second), 0x5410);
    const int down = Shift(pair) - Place(pair);
    return MaskAndFlip(down < 0 ? codes << -down : codes >> down, BothHalves(63 << Place(pair)),
                       P::Integer(Power(pair)));
  }

  const WintxWeight& weight_;
  int64_t first_;  // The lane's first channel, counted through the whole stack.
  const uint8_t* locals_;
  unsigned stride_, nibble_shift_;

 private:
  template <typename Value>
  DEVICE Value Of(const Value* by_channel, int row) const {
    return (by_channel + first_)[Layout::Further(row, n())];
  }

  int2_format::Codebook books_[kRows];
};

// The plain layout. A lane has adjacent channels, and reads them from four adjacent packed rows.
template <typename Tile>
class Int2Reader : public Int2Levels<Tile, Int2Reader<Tile>> {
  using T = typename Tile::T;
  using Base = Int2Levels<Tile, Int2Reader>;
  using Bytes = Integers<uint32_t, Base::kRows / 4>;  // One for each row.

 public:
  struct Piece {
    Bytes codes[4], locals;
  };

  static DEVICE unsigned RowOf(int row) { return Base::kRows * Lane::row() + row; }
  static DEVICE unsigned Further(int row, unsigned) { return row; }

  static DEVICE void Prefetch(const WintxWeight& weight, const Origin& origin, unsigned depth) {
    const int n = weight.columns, first = origin.channel;
    PrefetchColumn(weight.code_scale + first, Tile::kWidth / 16, 16);
    PrefetchColumn(weight.code_zp + first, Tile::kWidth / 16, 16);
    PrefetchColumn(static_cast<const T*>(weight.super_scale) + first, 1, 0);
    PrefetchColumn(weight.local_scale + first, depth / (2 * kWintxGroup), n);
    PrefetchColumn(static_cast<const uint8_t*>(weight.zipped) + first, depth / 4, n);
  }

  DEVICE Int2Reader(const WintxWeight& weight, const Origin& origin, unsigned k, unsigned stride)
      : Base(weight, origin, k, stride),
        codes_(static_cast<const uint8_t*>(weight.zipped) + this->first_ +
               (k / 4 + 4 * Lane::pair()) * weight.columns) {}

  DEVICE Piece Next() {
    Piece piece;
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) piece.codes[i] = Bytes::Load(codes_ + i * this->n());
    piece.locals = Bytes::Load(this->locals_);
    codes_ += uint64_t{this->stride_ / 4} * this->n();
    this->AdvanceLocals();
    return piece;
  }

  static DEVICE void LoadTokens(const T* in, int left, uint32_t* b) {
    LoadWordsIf<8>(left > 0, in + 16 * Lane::pair(), b);
  }

  DEVICE uint32_t Decode(const Piece& piece, int row, int pair) const {
    const auto byte = [&](int i) {
      return Base::Byte(piece.codes[pair / 4 * 2 + i].at[row / 4], row % 4);
    };
    return Base::Levels(row, byte(0), byte(1), pair);
  }

  DEVICE float LocalScale(const Piece& piece, int row) const {
    return this->Nibble(piece.locals.at[row / 4], row % 4);
  }

 private:
  const uint8_t* codes_;
};

// The experts' layout (interleaved_decoder.cuh). A lane reads one word of each of its channels.
template <typename Tile>
class InterleavedReader : public Int2Levels<Tile, InterleavedReader<Tile>> {
  using T = typename Tile::T;
  using Base = Int2Levels<Tile, InterleavedReader>;

 public:
  struct Piece {
    uint32_t codes[Base::kRows], locals[Base::kRows];
  };

  static DEVICE unsigned RowOf(int row) { return 8 * row + Lane::row(); }
  static DEVICE unsigned Further(int row, unsigned n) { return Tile::ChannelOf(row, n); }

  DEVICE InterleavedReader(const WintxWeight& weight, const Origin& origin, unsigned k,
                           unsigned stride)
      : Base(weight, origin, k, stride),
        codes_(static_cast<const uint8_t*>(weight.zipped) +
               (this->first_ - Lane::row()) * 16 * weight.groups + 2 * k + 4 * Lane::index()) {}

  DEVICE Piece Next() {
    const unsigned groups = this->weight_.groups;
    Piece piece;
#pragma unroll
    for (int row = 0; row < Base::kRows; ++row) {
      const unsigned further = Further(row, this->n());
      piece.codes[row] =
          *reinterpret_cast<const uint32_t*>(codes_ + uint64_t{16 * further} * groups);
      piece.locals[row] = this->locals_[further];
    }
    codes_ += 2 * this->stride_;
    this->AdvanceLocals();
    return piece;
  }

  static DEVICE void LoadTokens(const T* in, int left, uint32_t* b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) LoadWordsIf<1>(left > 0, in + 2 * Lane::pair() + 8 * i, b + i);
  }

  DEVICE uint32_t Decode(const Piece& piece, int row, int pair) const {
    const auto byte = [&](int i) { return Base::Byte(piece.codes[row], pair / 4 * 2 + i); };
    return Base::Levels(row, byte(0), byte(1), pair);
  }

  DEVICE float LocalScale(const Piece& piece, int row) const {
    return this->Nibble(piece.locals[row], 0);
  }

 private:
  const uint8_t* codes_;
};

}  // namespace paddle_ext::wintx
