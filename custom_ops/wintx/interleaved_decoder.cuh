// Dequantizes the experts' int2 layout in registers (see quantized_gemm/tile.cuh), for the forward:
// A = T(q * local_scale * super_scale).
//
// In this layout, 128 bytes hold one group of 8 channels, and such blocks run along K first. The
// row shuffle makes a lane's four bytes exactly its share of four slices, so no lane needs
// another's.
#pragma once

#include "quantized_gemm/tile.cuh"
#include "wintx/int2_pairs.cuh"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

template <typename Tile>
class InterleavedInt2::Decoder {
  using T = typename Tile::T;
  using Lane = quantized_gemm::Lane;
  using Origin = quantized_gemm::Origin;
  static constexpr int kBlocksAcross = Tile::kChannels / 8;
  static_assert(!Tile::kBackward);

 public:
  struct Packed {
    quantized_gemm::Box<128, kBlocksAcross, Tile::kGroups> bytes[Tile::kSections];
    quantized_gemm::Box<Tile::kChannels, CeilDiv(Tile::kGroups, 2)> local[Tile::kSections];
  };

  template <typename Copy>
  static HOST_DEVICE void ForEachBox(const WintxWeight& weight, const Origin& origin,
                                     Packed& packed, Copy copy) {
    using quantized_gemm::Corner, quantized_gemm::View;
    const int group = origin.k / kWintxGroup, n = weight.columns, pairs = weight.nibble_stride / 2;
    const View bytes{weight.zipped,       128,           weight.batch * n / 8,
                     128 * weight.groups, weight.groups, 128};
    const View local{weight.local_scale, n, weight.batch * pairs};
    UNROLL
    for (int section = 0; section < Tile::kSections; ++section) {
      const int channel = origin.channel + section * (n / Tile::kSections);
      copy(packed.bytes[section], bytes, Corner{0, origin.matrix * (n / 8) + channel / 8, group});
      copy(packed.local[section], local, Corner{channel, origin.matrix * pairs + group / 2});
    }
  }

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
          Lane::index(), chunk * kBlocksAcross + offset / 8);
    }
    const unsigned group = static_cast<unsigned>(origin.k) / kWintxGroup + chunk;
    const bool inside = chunk == 0 || group < static_cast<unsigned>(weight.groups);
    steps_ = int2_format::Steps<T>::Of(inside ? locals >> (group % 2 ? 0 : 4) : 0, supers_);
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t rows = books_[half].RowsOf(int2_format::ByteOf(bytes_[half], slice));
      a[half] = steps_.Spread(half).Times(rows >> 6);
      a[half + 2] = steps_.Spread(half).Times(rows);
    }
  }

 private:
  unsigned first_row_;
  int2_format::Codebook books_[2];
  uint32_t bytes_[2];
  // These two hold a 16-bit value for each half of the fragment.
  uint32_t supers_;
  int2_format::Steps<T> steps_;
};

}  // namespace paddle_ext::wintx
