// Dequantizes the experts' int2 layout in registers (see quantized_gemm/tile.cuh):
// A = T(q * local_scale * super_scale).
//
// In this layout, 128 bytes hold one group of 8 channels, and such blocks run along K first. Byte
// 4 * p + s of a channel's 16 holds k = 2p, 2p + 1, 2p + 8 and 2p + 9 of the group's s-th 16.
#pragma once

#include "wintx/int2_channels.cuh"

namespace paddle_ext::wintx {

template <typename Tile>
struct InterleavedCodes {
  static constexpr int kBlocksAcross = Tile::kChannels / 8;

  Box<128, kBlocksAcross, Tile::kGroups> bytes[Tile::kSections];
  Box<Tile::kChannels, CeilDiv(Tile::kGroups, 2)> local[Tile::kSections];

  template <typename Copy>
  HOST_DEVICE void ForEachBox(const WintxWeight& weight, const Origin& origin, Copy copy) {
    const int group = origin.k / kWintxGroup, n = weight.columns, pairs = weight.nibble_stride / 2;
    const View all_bytes{weight.zipped,       128,           weight.batch * n / 8,
                         128 * weight.groups, weight.groups, 128};
    const View all_local{weight.local_scale, n, weight.batch * pairs};
    UNROLL
    for (int section = 0; section < Tile::kSections; ++section) {
      const int channel = origin.channel + section * (n / Tile::kSections);
      copy(bytes[section], all_bytes, Corner{0, origin.matrix * (n / 8) + channel / 8, group});
      copy(local[section], all_local, Corner{channel, origin.matrix * pairs + group / 2});
    }
  }
};

// A lane's four bytes are exactly its share of four slices, so no lane needs another's.
template <typename Tile>
class InterleavedForward {
  using T = typename Tile::T;

 public:
  using Packed = InterleavedCodes<Tile>;

  DEVICE void Start(const WintxWeight& weight, const Origin& origin, unsigned first_row) {
    const int64_t section_size = weight.columns / Tile::kSections;
    first_row_ = first_row;
    supers_ = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A fragment past the last channel reads the last one's, and its sums are never stored.
      const int64_t first = Min(origin.channel + Tile::OffsetOf(first_row, half), section_size - 8);
      const int64_t own = origin.matrix * weight.columns + Tile::SectionOf(half) * section_size +
                          first + Lane::row();
      books_[half] = {weight.code_scale[own], weight.code_zp[own]};
      supers_ |= uint32_t{static_cast<const T*>(weight.super_scale)[own].bits} << 16 * half;
    }
  }

  DEVICE void Load(const WintxWeight& weight, const Origin& origin, const Packed& packed,
                   int chunk) {
    uint32_t locals = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned section = Tile::SectionOf(half), offset = Tile::OffsetOf(first_row_, half);
      locals |= *packed.local[section].At(chunk / 2, offset + Lane::row()) << 16 * half;
      bytes_[half] = packed.bytes[section].template Read<uint32_t>(
          Lane::index(), chunk * Packed::kBlocksAcross + offset / 8);
    }
    const unsigned group = static_cast<unsigned>(origin.k) / kWintxGroup + chunk;
    const bool inside = chunk == 0 || group < static_cast<unsigned>(weight.groups);
    steps_ = Steps<T>::Of(inside ? locals >> (group % 2 ? 0 : 4) : 0, supers_);
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t rows = books_[half].RowsOf(ByteOf(bytes_[half], slice));
      a[half] = steps_.Spread(half).Times(rows >> 6);
      a[half + 2] = steps_.Spread(half).Times(rows);
    }
  }

 private:
  unsigned first_row_;
  Codebook books_[2];
  uint32_t bytes_[2];
  // These two hold a 16-bit value for each half of the fragment.
  uint32_t supers_;
  Steps<T> steps_;
};

// A byte serves both halves of the fragment, in two adjacent rows. Of a slice's four channels that
// those two lanes need, each expands two. Lane l also makes the steps of the chunk's l-th pair.
template <typename Tile>
class InterleavedBackward {
  using T = typename Tile::T;

 public:
  using Packed = WithChannels<Tile, InterleavedCodes<Tile>>;

  DEVICE void Start(const WintxWeight&, const Origin&, unsigned first_row) {
    first_row_ = first_row;
  }

  DEVICE void Load(const WintxWeight&, const Origin&, const Packed& packed, int chunk) {
    const unsigned pair = chunk * kChunk / 2 + Lane::index();
    steps_ = packed.StepsOf(pair, packed.local[0].template Read<uint16_t>(pair), first_row_);
    const unsigned byte = 32 * Lane::pair() + Lane::row() / 2 * 4 + first_row_ % kChunk / 16;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      const unsigned block = chunk * kChunk / 8 + 2 * slice + Lane::row() % 2;
      const unsigned row = first_row_ / kChunk * Packed::kBlocksAcross + block;
      codes_[slice] = packed.CodesOf(4 * block + Lane::pair(), *packed.bytes[0].At(row, byte),
                                     *packed.bytes[0].At(row, byte + 16));
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const Steps<T> steps = StepsInSlice(steps_, slice, later);
      const uint32_t both = FromLane(codes_[slice], (Lane::index() & ~4) + 4 * later);
      const uint32_t rows = both >> (Lane::row() % 2 ? 0 : 3);
      a[2 * later] = steps.Times(rows >> 6);
      a[2 * later + 1] = steps.Times(rows);
    }
  }

 private:
  unsigned first_row_;
  uint32_t codes_[4];
  Steps<T> steps_;
};

}  // namespace paddle_ext::wintx
