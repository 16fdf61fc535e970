// The plain int2 layout as a format of the fused kernels (fused/tile.cuh).
//
// A fragment's 256 weights come from 64 bytes, and each byte's four rows belong to several lanes.
// So every lane expands two bytes into codes, and fetches the codes that it needs from the others.
#include "fused/launch.cuh"
#include "wintx/int2_pairs.cuh"
#include "wintx/wintx.h"

namespace paddle_ext {
namespace {

using namespace int2_format;

DEVICE uint32_t FromLane(uint32_t value, unsigned lane) { return __shfl_sync(~0u, value, lane); }

// The boxes that both directions have.
template <typename Tile>
struct Codes {
  Box<Tile::kChannels, 16 * Tile::kGroups> bytes;
  Box<Tile::kChannels> local;  // A stage's groups share a byte.

  template <typename Copy>
  HOST_DEVICE void ForEachBox(const WintxWeight& weight, int k, int n, Copy copy) {
    copy(bytes, View{weight.zipped, weight.columns, 16 * weight.groups}, Corner{n, k / 4});
    copy(local, View{weight.local_scale, weight.columns, CeilDiv(weight.groups, 2)},
         Corner{n, k / 128});
  }
};

// Lane (row, pair) expands column 2 * row + pair % 2, at packed rows pair / 2 and two later.
template <typename Tile>
class Forward : public Tile {
 public:
  using T = typename Tile::T;
  using Gemm = WintxGemm;
  using Packed = Codes<Tile>;

  template <typename Copy>
  static HOST_DEVICE void ForEachBox(const Gemm& gemm, const Part& part, int step, Packed& packed,
                                     Copy copy) {
    packed.ForEachBox(gemm.weight, Tile::FirstK(part, step), part.column, copy);
  }

  DEVICE void Start(const Gemm& gemm, const Part& part, unsigned column) {
    column_ = column;
    const int first = Min(part.column + column, gemm.width - 16);
    const int own = first + 2 * Lane::row() + Lane::pair() % 2;
    book_ = {gemm.weight.code_scale[own], gemm.weight.code_zp[own]};
    const T* super = static_cast<const T*>(gemm.weight.super_scale) + first + Lane::row();
    supers_ = super[0].bits | uint32_t{super[8].bits} << 16;
  }

  DEVICE void Load(const Gemm& gemm, const Part& part, int step, const Packed& packed, int chunk) {
    const unsigned lane = Lane::index(), k = Tile::FirstK(part, step) + chunk * kChunk;
    const unsigned packed_row = 16 * chunk + lane / 8 * 4 + lane % 2 * 2 + lane % 8 / 4;
    LoadMatrices<true>(bytes_, packed.bytes.Address(packed_row, column_));
    if (chunk == 0) {
      const uint8_t* local = packed.local.At(0, column_ + Lane::row());
      locals_ = local[0] | local[8] << 16;
    }
    const bool inside = chunk == 0 || k < static_cast<unsigned>(gemm.depth);
    steps_ = Steps<T>::Of(inside ? locals_ >> (k / kChunk % 2 ? 0 : 4) : 0, supers_);
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
    const unsigned odd = Lane::pair() % 2;
    const unsigned owner = Lane::row() / 2 * 4 + Lane::pair() / 2 * 2 + Lane::row() % 2;
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const uint32_t rows = book_.RowsOf(bytes_[slice], 2 * later + odd);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        a[2 * later + lower] =
            steps_.Spread(lower).Times(FromLane(rows, owner + 16 * lower) >> (odd ? 0 : 6));
      }
    }
  }

 private:
  unsigned column_;
  Codebook book_;
  uint32_t bytes_[4];
  uint32_t supers_, locals_;  // With a half for each of the lane's two rows, as in steps_.
  Steps<T> steps_;
};

// Lane (row, pair) expands packed row row / 2, at channel 4 * pair + 2 * (row % 2) and the next.
// Lane l also makes the steps of channels 2l and 2l + 1 of the chunk.
template <typename Tile>
class Backward : public Tile {
 public:
  using T = typename Tile::T;
  using Gemm = WintxGemm;
  struct Packed : Codes<Tile> {
    Box<4 * Tile::kChannels> code_scale, code_zp;
    Box<2 * Tile::kChannels> super;
  };

  template <typename Copy>
  static HOST_DEVICE void ForEachBox(const Gemm& gemm, const Part& part, int step, Packed& packed,
                                     Copy copy) {
    const WintxWeight& weight = gemm.weight;
    const int n = Tile::FirstChannel(part, step);
    packed.ForEachBox(weight, part.column, n, copy);
    copy(packed.code_scale, View{weight.code_scale, 4 * weight.columns}, Corner{4 * n});
    copy(packed.code_zp, View{weight.code_zp, 4 * weight.columns}, Corner{4 * n});
    copy(packed.super, View{weight.super_scale, 2 * weight.columns}, Corner{2 * n});
  }

  DEVICE void Start(const Gemm&, const Part&, unsigned column) { column_ = column; }

  DEVICE void Load(const Gemm&, const Part&, int, const Packed& packed, int chunk) {
    const unsigned lane = Lane::index(), first_pair = chunk * kChunk / 2;
    uint32_t bytes[4];
    LoadMatrices(bytes,
                 packed.bytes.Address(column_ / 4 + lane % 8 / 2, chunk * kChunk + lane / 8 * 16));
    const uint32_t locals =
        __byte_perm(packed.local.template Read<uint16_t>(first_pair + lane), 0, 0x4140);
    steps_ = Steps<T>::Of(locals >> (column_ < kChunk ? 4 : 0),
                          packed.super.template Read<uint32_t>(first_pair + lane));
    const unsigned own = first_pair + 2 * Lane::pair() + Lane::row() % 2,
                   byte = Lane::row() % 2 * 2;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      const float2 scale = packed.code_scale.template Read<float2>(own + 8 * slice);
      const float2 zp = packed.code_zp.template Read<float2>(own + 8 * slice);
      codes_[slice] = __byte_perm(Codebook(scale.x, zp.x).CodeOf(bytes[slice], byte),
                                  Codebook(scale.y, zp.y).CodeOf(bytes[slice], byte + 1), 0x5410);
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
    const unsigned owner = Lane::row() / 4 * 8 + Lane::pair() % 2 * 4 + Lane::pair() / 2;
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const unsigned pair = 8 * slice + 4 * later + Lane::pair();
      const Steps<T> steps{FromLane(steps_.first, pair), FromLane(steps_.second, pair)};
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const uint32_t both = FromLane(codes_[slice], owner + 16 * lower + 2 * later);
        a[2 * later + lower] = steps.Times(both >> (9 - 3 * (Lane::row() % 4)));
      }
    }
  }

 private:
  unsigned column_;
  uint32_t codes_[4];
  Steps<T> steps_;
};

}  // namespace

Status LaunchInt2(const WintxGemm& gemm, const ProductPlan& plan, const Queue& queue) {
  return gemm.backward ? LaunchFused<Backward, true>(gemm, plan, queue)
                       : LaunchFused<Forward, false>(gemm, plan, queue);
}

}  // namespace paddle_ext
