// What the fused weight-only kernels share: a stage of shared memory, the way from packed codes to
// tensor-core fragments, and the way from accumulators to the result.
//
// They compute the transposed product, out^T[columns, tokens] = A @ in^T, so that the weight is the
// operand that lives in registers and the tokens are the side that may be short. A is W^T going
// forward and W going backward. Both come from the same bytes: seen as 16-bit units, a piece
// (layout.h) is one channel's row of an 8 x 8 matrix whose unit u holds k = u, u + 8, ... in its
// fields. ldmatrix then hands a lane two adjacent k of one channel, and ldmatrix.trans one k of two
// adjacent channels, which are exactly the pairs that the two fragments need.
#pragma once

#include <iterator>

#include "common/launch.cuh"
#include "common/tensor_core.cuh"
#include "weight_only/plan.h"

namespace paddle_ext {

// T(q * scale) for the two codes in the low bits of each half of `codes`. A code is put in the
// mantissa of a power of two whose last place is worth one, and the surplus subtracted, exactly.
template <typename T, int kBits>
DEVICE uint32_t DecodePair(uint32_t codes, uint32_t scales) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  constexpr uint32_t kPower = kHalf ? 0x6400 : 0x4300, kOne = kHalf ? 0x3c00 : 0x3f80,
                     kSign = 0x8000;
  uint32_t biased, surplus;
  if constexpr (kHalf || kBits == 4) {
    biased = MaskAndFlip(codes, BothHalves(Layout<kBits>::kMask), BothHalves(kPower));
    surplus = BothHalves(kSign | kPower | Layout<kBits>::kZero);
  } else {  // bf16 has room for seven bits. The eighth chooses between subtracting 256 and 128.
    biased = MaskAndFlip(codes, BothHalves(0x7f), BothHalves(kPower));
    surplus = MaskAndFlip(codes, BothHalves(0x80), BothHalves(kSign | kPower | 0x80));
  }
  return FmaPairs<T>(FmaPairs<T>(biased, BothHalves(kOne), surplus), scales, BothHalves(kSign));
}

// One tile of the result, over steps [first_step, end_step) of the depth.
struct Part {
  int token, column, split, first_step, end_step;
};

template <typename T_, int kBits_, bool kBackward_, int kTokens_, int kDepth_, int kWarps_,
          int kFragments_>
struct Fused {
  using T = T_;
  using L = Layout<kBits_>;
  static constexpr bool kBackward = kBackward_;
  static constexpr int kBits = kBits_, kTokens = kTokens_, kDepth = kDepth_, kWarps = kWarps_,
                       kFragments = kFragments_;
  static constexpr int kColumns = kWarps * kFragments * 16, kChunks = kDepth / kTileDepth;

  // The part of the weight in a stage: kTilesDown by kTilesAcross packed tiles.
  static constexpr int kChannels = kBackward ? kDepth : kColumns;
  static constexpr int kTilesDown = (kBackward ? kColumns : kDepth) / kTileDepth;
  static constexpr int kTilesAcross = kChannels / L::kTileChannels;

  // `in` and `codes` are swizzled. `scales` starts at the row for the stage's first k.
  struct alignas(1024) Stage {
    T in[kChunks][kTokens][kTileDepth];
    uint8_t codes[kTilesDown][kTilesAcross][kTileBytes];
    T scales[kTilesDown][kChannels];
  };

  using Accumulators = float[kFragments][kTokens / 2];

  // Neighbouring parts share their tokens, so the weight stays in L2 and `in` streams through.
  static DEVICE Part PartAt(const WeightOnlyPlan& plan, unsigned index) {
    const int across = index % plan.tiles_across, rest = index / plan.tiles_across;
    const int split = rest % plan.splits;
    return {rest / plan.splits * kTokens, across * kColumns, split,
            plan.steps * split / plan.splits, plan.steps * (split + 1) / plan.splits};
  }

  static DEVICE int FirstK(const Part& part, int step) {
    return kBackward ? part.column : step * kDepth;
  }
  static DEVICE int FirstChannel(const Part& part, int step) {
    return kBackward ? step * kDepth : part.column;
  }

  static DEVICE unsigned ColumnInTile(int fragment) {
    return (threadIdx.x / kWarp * kFragments + fragment) * 16;
  }

  // A warp's columns of the weight, for one chunk of 64 along the depth, still packed.
  class Weights {
   public:
    DEVICE Weights(const Stage& stage, const PackedWeight& weight, int first_k, int chunk) {
      const unsigned lane = threadIdx.x % kWarp, depth = chunk * kTileDepth;
      // Stages start on a multiple of 128, or else hold a single tile along k.
      const unsigned k = kBackward ? ColumnInTile(0) : depth;
      const T* scales = stage.scales[weight.ScaleRow(k)];
      if constexpr (kBackward) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          LoadMatrices(scales_ + 4 * half,
                       SharedAddress(scales + depth + 32 * half + lane / 8 * 8));
#pragma unroll
          for (int f = 0; f < kFragments; f += kFragmentsInPiece) {
            LoadMatrices<true>(codes_[f] + 4 * half,
                               PieceAddress(stage, ColumnInTile(f), depth + 32 * half + lane));
          }
        }
      } else {
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
#pragma unroll
          for (int half = 0; half < kBits / 4; ++half) {
            const unsigned piece = 2 * half + lane / 16;
            LoadMatrices(codes_[f] + 4 * half, PieceAddress(stage, depth + piece * L::kPieceDepth,
                                                            ColumnInTile(f) + lane % 16));
          }
#pragma unroll
          for (int half = 0; half < 2; ++half) {  // Past the end, code 0 must not overflow to Inf.
            const T scale = scales[ColumnInTile(f) + 8 * half + lane / 4];
            scales_[2 * f + half] =
                chunk == 0 || first_k + k < weight.k ? BothHalves(scale.bits) : 0;
          }
        }
      }
    }

    // The 16 x 16 fragment f of A, for the slice-th 16 of the depth.
    DEVICE void Decode(int f, int slice, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int lower = i % 2, later = i / 2;  // In the fragment's rows, and in its depth.
        if constexpr (kBackward) {
          const unsigned octet = ColumnInTile(f) % L::kPieceDepth / 8 + lower;
          const uint32_t codes = codes_[f - f % kFragmentsInPiece][2 * slice + later];
          a[i] = DecodePair<T, kBits>(codes >> octet * kBits, scales_[2 * slice + later]);
        } else {
          const int octet = (2 * slice + later) % L::kPieceOctets;
          const uint32_t codes = codes_[f][slice / kFragmentsInPiece * 2 + lower];
          a[i] = DecodePair<T, kBits>(codes >> octet * kBits, scales_[2 * f + lower]);
        }
      }
    }

   private:
    static constexpr int kFragmentsInPiece = L::kPieceDepth / 16;

    static DEVICE uint32_t PieceAddress(const Stage& stage, unsigned k, unsigned channel) {
      const unsigned piece =
          (channel % L::kTileChannels * kTileDepth + k % kTileDepth) / L::kPieceDepth;
      return SharedAddress(stage.codes) + k / kTileDepth * sizeof(stage.codes[0]) +
             Swizzled(channel / L::kTileChannels, piece);
    }

    uint32_t codes_[kFragments][8], scales_[8];
  };

  static DEVICE void Store(const Accumulators& acc, const WeightOnlyGemm& gemm, const Part& part,
                           float* partials) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const int column = part.column + ColumnInTile(f);
      if (column >= gemm.width()) continue;
      if (partials) {
        StoreSums(acc[f], gemm, part.token, partials + part.split * gemm.m * gemm.width() + column);
      } else {
        StoreResults(acc[f], gemm, part.token, column);
      }
    }
  }

 private:
  // A lane holds columns lane / 4 and 8 more, of tokens 2 * (lane % 4) and the next, in each 8.
  static DEVICE void StoreSums(const float* acc, const WeightOnlyGemm& gemm, int first_token,
                               float* sums) {
    const int lane = threadIdx.x % kWarp, token = first_token + lane % 4 * 2;
    const int width = gemm.width(), tokens_left = gemm.m - token;
    sums += int64_t{token} * width + lane / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int ahead = i / 4 * 8 + i % 2;
      if (ahead < tokens_left) sums[int64_t{ahead} * width + i % 4 / 2 * 8] = acc[i];
    }
  }

  // After a transpose and a swap between neighbours, four lanes hold one token's 32 bytes.
  static DEVICE void StoreResults(const float* acc, const WeightOnlyGemm& gemm, int first_token,
                                  int column) {
    const int lane = threadIdx.x % kWarp, odd = lane % 2, token = first_token + lane / 4;
    const int width = gemm.width(), tokens_left = gemm.m - token;
    const T* bias = static_cast<const T*>(gemm.bias) + column + lane / 4;
    const float low = gemm.bias ? Widen(bias[0]) : 0, high = gemm.bias ? Widen(bias[8]) : 0;
    T* out =
        static_cast<T*>(gemm.out) + int64_t{token} * width + column + odd * 8 + lane % 4 / 2 * 4;
#pragma unroll
    for (int ahead = 0; ahead < kTokens; ahead += 8, acc += 4) {
      const uint32_t left = TransposeMatrix(NarrowPair<T>(acc[0] + low, acc[1] + low));
      const uint32_t right = TransposeMatrix(NarrowPair<T>(acc[2] + high, acc[3] + high));
      const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
      if (ahead < tokens_left) {
        *reinterpret_cast<uint2*>(out + int64_t{ahead} * width) =
            odd ? uint2{other, right} : uint2{left, other};
      }
    }
  }
};

// Calls `body(Fused<...>{}, blocks_per_sm)` for the plan's entry of kTiles.
template <const auto& kTiles, int kIndex = 0, typename Body>
Status DispatchFused(const WeightOnlyGemm& gemm, const WeightOnlyPlan& plan, Body body) {
  if constexpr (kIndex + 1 < std::size(kTiles)) {
    if (plan.tile != kIndex) return DispatchFused<kTiles, kIndex + 1>(gemm, plan, body);
  }
  return DispatchPacked(gemm.weight, [&](auto type, auto bits) {
    return DispatchBool(gemm.backward, [&](auto backward) {
      constexpr FusedTile kTile = kTiles[kIndex];
      return body(Fused<decltype(type), decltype(bits)::value, decltype(backward)::value,
                        kTile.tokens, kTile.depth, kTile.warps, kTile.fragments>{},
                  std::integral_constant<int, kTile.blocks_per_sm>{});
    });
  });
}

}  // namespace paddle_ext
