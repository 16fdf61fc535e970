// The linear layer's GPU kernels for int2 in the plain layout, and the decoders that dequantize it
// in registers (see quantized_gemm/tile.cuh): A = T(q * local_scale * super_scale).
//
// A fragment's 256 weights come from 64 bytes, and the four weights of a byte belong to several
// lanes. So each lane expands two bytes into codes, and shuffles fetch the codes that it needs.
#include "quantized_gemm/launch.cuh"
#include "wintx/int2_channels.cuh"
#include "wintx/int2_reader.cuh"

namespace paddle_ext::wintx {

// The boxes that both directions have.
template <typename Tile>
struct Codes {
  Box<Tile::kChannels, 16 * Tile::kGroups> bytes;
  Box<Tile::kChannels, CeilDiv(Tile::kGroups, 2)> local;  // Two groups share a byte.

  template <typename Copy>
  HOST_DEVICE void ForEachBox(const WintxWeight& weight, const Origin& origin, Copy copy) {
    const auto [matrix, k, n] = origin;
    const int rows = 16 * weight.groups, pairs = weight.nibble_stride / 2;
    copy(bytes, View{weight.zipped, weight.columns, weight.batch * rows},
         Corner{n, matrix * rows + k / 4});
    copy(local, View{weight.local_scale, weight.columns, weight.batch * pairs},
         Corner{n, matrix * pairs + k / 128});
  }
};

// Lane (row, pair) expands column 2 * row + pair % 2, at packed rows pair / 2 and two later.
template <typename Tile>
class Int2Forward {
  using T = typename Tile::T;
  static_assert(Tile::kSections == 1);

 public:
  using Packed = Codes<Tile>;

  DEVICE void Start(const WintxWeight& weight, const Origin& origin, unsigned first_row) {
    first_row_ = first_row;
    const int width = weight.columns;
    const int first = origin.matrix * width + Min(origin.channel + first_row, width - 16);
    const int own = first + 2 * Lane::row() + Lane::pair() % 2;
    book_ = {weight.code_scale[own], weight.code_zp[own]};
    const T* super = static_cast<const T*>(weight.super_scale) + first + Lane::row();
    supers_ = super[0].bits | uint32_t{super[8].bits} << 16;
  }

  DEVICE void Load(const WintxWeight& weight, const Origin& origin, const Packed& packed,
                   int chunk) {
    const unsigned lane = Lane::index(), k = origin.k + chunk * kChunk;
    const unsigned packed_row = 16 * chunk + lane / 8 * 4 + lane % 2 * 2 + lane % 8 / 4;
    LoadMatrices<true>(bytes_, packed.bytes.Address(packed_row, first_row_));
    if (chunk == 0) {
      const uint8_t* local = packed.local.At(0, first_row_ + Lane::row());
      locals_ = local[0] | local[8] << 16;
    }
    const bool inside = chunk == 0 || k < static_cast<unsigned>(weight.groups * kChunk);
    steps_ = Steps<T>::Of(inside ? locals_ >> (k / kChunk % 2 ? 0 : 4) : 0, supers_);
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
    const unsigned odd = Lane::pair() % 2;
    const unsigned owner = Lane::row() / 2 * 4 + Lane::pair() / 2 * 2 + Lane::row() % 2;
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const uint32_t rows = book_.RowsOf(ByteOf(bytes_[slice], 2 * later + odd));
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        a[2 * later + lower] =
            steps_.Spread(lower).Times(FromLane(rows, owner + 16 * lower) >> (odd ? 0 : 6));
      }
    }
  }

 private:
  unsigned first_row_;
  Codebook book_;
  uint32_t bytes_[4];
  uint32_t supers_, locals_;  // With a half for each of the lane's two rows, as in steps_.
  Steps<T> steps_;
};

// Lane (row, pair) expands packed row row / 2, at channel 4 * pair + 2 * (row % 2) and the next.
// Lane l also makes the steps of channels 2l and 2l + 1 of the chunk.
template <typename Tile>
class Int2Backward {
  using T = typename Tile::T;
  static_assert(Tile::kSections == 1);

 public:
  using Packed = WithChannels<Tile, Codes<Tile>>;

  DEVICE void Start(const WintxWeight&, const Origin&, unsigned first_row) {
    first_row_ = first_row;
  }

  DEVICE void Load(const WintxWeight&, const Origin&, const Packed& packed, int chunk) {
    const unsigned lane = Lane::index(), first_pair = chunk * kChunk / 2;
    uint32_t bytes[4];
    LoadMatrices(
        bytes, packed.bytes.Address(first_row_ / 4 + lane % 8 / 2, chunk * kChunk + lane / 8 * 16));
    const unsigned pair = first_pair + lane;
    steps_ = packed.StepsOf(pair, packed.local.template Read<uint16_t>(pair), first_row_);
    const unsigned own = first_pair + 2 * Lane::pair() + Lane::row() % 2,
                   byte = Lane::row() % 2 * 2;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      codes_[slice] = packed.CodesOf(own + 8 * slice, ByteOf(bytes[slice], byte),
                                     ByteOf(bytes[slice], byte + 1));
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
    const unsigned owner = Lane::row() / 4 * 8 + Lane::pair() % 2 * 4 + Lane::pair() / 2;
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const Steps<T> steps = StepsInSlice(steps_, slice, later);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const uint32_t both = FromLane(codes_[slice], owner + 16 * lower + 2 * later);
        a[2 * later + lower] = steps.Times(both >> int2_format::Shift(Lane::row() % 4));
      }
    }
  }

 private:
  unsigned first_row_;
  uint32_t codes_[4];
  Steps<T> steps_;
};

}  // namespace paddle_ext::wintx

namespace paddle_ext::quantized_gemm {

template Status Launch(const Kernel<wintx::Int2>&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
