// The linear layer's GPU kernels for int2.5, and the decoders that dequantize it in registers (see
// quantized_gemm/tile.cuh): A = T(q * step), where step = local_scale * super_scale.
//
// ldmatrix takes any address for each of its rows. We give it the word that holds each k, with
// repeats, so every 16-bit half of a fragment's registers gets the word of its own weight. A step
// has up to 24 significant bits, so each weight is then computed in fp32.
#include "quantized_gemm/launch.cuh"
#include "wintx/int25_reader.cuh"

namespace paddle_ext::wintx {

using namespace quantized_gemm;
using namespace int25_format;

// The rotation that takes the window of row k, in a register's `half`, to the top of a mantissa.
DEVICE unsigned Rotation(unsigned k, int half) { return 20 - 16 * half - Shift(k % kRowsPerWord); }

template <typename T>
DEVICE float Weight(uint32_t words, unsigned rotation, float step) {
  const uint32_t window = __funnelshift_l(words, words, rotation);
  const float biased = __uint_as_float(MaskAndFlip(window, 7 << 20, 0x41000000));  // q + 12
  // A bf16 scale leaves the step short enough for 12 times it to be exact.
  return std::is_same_v<T, Half> ? (biased - 12) * step : __fmaf_rn(biased, step, -12 * step);
}

// Boxes of 64 channels, so that their rows are swizzled.
template <typename Tile>
struct Words {
  Box<128, kWords * Tile::kGroups> at[Tile::kChannels / 64];

  template <typename Copy>
  HOST_DEVICE void ForEachBox(const WintxWeight& weight, const Origin& origin, Copy copy) {
    UNROLL
    for (int i = 0; i < Tile::kChannels / 64; ++i) {
      copy(at[i], View{weight.zipped, 2 * weight.columns, kWords * weight.groups},
           Corner{2 * (origin.channel + 64 * i), origin.k / kChunk * kWords});
    }
  }
};

template <typename Tile>
class Int25Forward {
  using T = typename Tile::T;
  static_assert(Tile::kSections == 1);

 public:
  using Packed = Words<Tile>;

  DEVICE void Start(const WintxWeight& weight, const Origin& origin, unsigned first_row) {
    first_row_ = first_row;
    const T* super = static_cast<const T*>(weight.super_scale) +
                     Min(origin.channel + first_row, weight.columns - 16) + Lane::row();
    supers_[0] = Widen(super[0]), supers_[1] = Widen(super[8]);
#pragma unroll
    for (int i = 0; i < 2 * kRowsPerWord; ++i) {
      rotations_[i / 2][i % 2] = Rotation(i / 2 + 2 * Lane::pair() + i % 2, i % 2);
    }
  }

  DEVICE void Load(const WintxWeight&, const Origin&, const Packed& packed, int chunk) {
    const auto& box = packed.at[first_row_ / 64];
    const unsigned lane = Lane::index(), first = first_row_ % 64;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      const unsigned k = 16 * slice + lane / 16 * 8 + lane % 8;
      LoadMatrices<true>(words_[slice], box.Address(kWords * chunk + k / kRowsPerWord,
                                                    2 * first + lane / 8 % 2 * 16));
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint16_t last =
          box.template Read<uint16_t>(first + 8 * lower + Lane::row(), kWords * chunk + kScaleWord);
      steps_[lower] = LocalScale(last) * supers_[lower];
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned* rotations = rotations_[(16 * slice + i / 2 * 8) % kRowsPerWord];
      a[i] = NarrowPair<T>(Weight<T>(words_[slice][i], rotations[0], steps_[i % 2]),
                           Weight<T>(words_[slice][i], rotations[1], steps_[i % 2]));
    }
  }

 private:
  unsigned first_row_, rotations_[kRowsPerWord][2];
  float supers_[2], steps_[2];
  uint32_t words_[4][4];
};

// Lane l makes the steps of channels 2l and 2l + 1 of the chunk, and hands them round.
template <typename Tile>
class Int25Backward {
  using T = typename Tile::T;
  static_assert(Tile::kSections == 1);

 public:
  struct Packed : Words<Tile> {
    Box<2 * Tile::kChannels> super;

    template <typename Copy>
    HOST_DEVICE void ForEachBox(const WintxWeight& weight, const Origin& origin, Copy copy) {
      Words<Tile>::ForEachBox(weight, origin, copy);
      copy(super, View{weight.super_scale, 2 * weight.columns}, Corner{2 * origin.channel});
    }
  };

  DEVICE void Start(const WintxWeight&, const Origin&, unsigned first_row) {
    first_row_ = first_row;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rotations_[i / 2][i % 2] = Rotation(first_row % kChunk + i / 2 * 8 + Lane::row(), i % 2);
    }
  }

  DEVICE void Load(const WintxWeight&, const Origin&, const Packed& packed, int chunk) {
    const unsigned lane = Lane::index(), first_word = first_row_ / kChunk * kWords;
    const unsigned word = first_word + (first_row_ % kChunk + lane % 16) / kRowsPerWord;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      LoadMatrices(words_[slice], packed.at[chunk].Address(word, 32 * slice + lane / 16 * 16));
    }
    const uint32_t last = packed.at[chunk].template Read<uint32_t>(lane, first_word + kScaleWord);
    const uint32_t supers = packed.super.template Read<uint32_t>(chunk * kChunk / 2 + lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      steps_[half] = LocalScale(last >> 16 * half) * WidenFromPair<T>(supers, half);
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const unsigned pair = 8 * slice + 4 * later + Lane::pair();
      const float low = __shfl_sync(~0u, steps_[0], pair), high = __shfl_sync(~0u, steps_[1], pair);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const uint32_t words = words_[slice][2 * later + lower];
        a[2 * later + lower] = NarrowPair<T>(Weight<T>(words, rotations_[lower][0], low),
                                             Weight<T>(words, rotations_[lower][1], high));
      }
    }
  }

 private:
  unsigned first_row_, rotations_[2][2];
  float steps_[2];
  uint32_t words_[4][4];
};

}  // namespace paddle_ext::wintx

namespace paddle_ext::quantized_gemm {

template Status Launch(const Kernel<wintx::Int25>&, const Queue&);

}  // namespace paddle_ext::quantized_gemm
