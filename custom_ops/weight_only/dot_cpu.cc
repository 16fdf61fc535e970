// sums[m, n] = in[m, K] @ W for few tokens on the CPU, as in decoding.
//
// The dequantized weight is never stored. One channel at a time is dequantized in registers, and
// multiplied by up to eight tokens. If the weights need not be rounded, a code takes only a mask
// and a conversion, and the rest is done once for each chunk of 64, or of 32 for such groups:
//
//   sum += scale * (the sum over k of code * in - the sum over k of zero * in)
//
// where `zero` is the code of q = z.
#include <vector>

#include "weight_only/cpu_decoder.h"
#include "weight_only/weight_only.h"

namespace paddle_ext::weight_only {
namespace {

using quantized_gemm::Dots;

constexpr int kMostTokens = 8, kOctets = kLeastGroup / 8;

// One token's chunk, as the inner loops read it.
template <int kDepth>
struct Chunk {
  Floats octets[kDepth / 8];  // For unrounded weights, each is divided by its field's place value.
  Floats start;               // The sums of -zero * in, for z = 0.
};

// Lays the tokens out as [chunk][token].
template <int kBits, int kDepth>
std::vector<Chunk<kDepth>> Prepare(const float* in, int tokens, int64_t depth, bool rounds) {
  std::vector<Chunk<kDepth>> chunks(depth / kDepth * tokens);
  Chunk<kDepth>* chunk = chunks.data();
  for (int64_t k = 0; k < depth; k += kDepth) {
    for (int token = 0; token < tokens; ++token, ++chunk) {
      for (int octet = 0; octet < kDepth / 8; ++octet) {
        const Floats x =
            *reinterpret_cast<const UnalignedFloats*>(in + token * depth + k + 8 * octet);
        const int shift = rounds ? 0 : octet % Layout<kBits>::kPieceOctets * kBits;
        chunk->octets[octet] = x * (1.0f / (1 << shift));
        chunk->start -= x * float{Layout<kBits>::kZero};
      }
    }
  }
  return chunks;
}

enum class Weights { kUnrounded, kModest, kAny };

// The sums of channel n, which go `stride` apart.
template <typename T, int kBits, int kDepth, int kTokens, Weights kWeights>
void Dot(const PackedWeight& weight, int64_t n, const Chunk<kDepth>* chunks, float* sums,
         int64_t stride) {
  const ChannelDecoder<T, kBits> decoder(weight, n);
  // While the channels of one row of tiles take their turns, they prefetch the next row.
  const int64_t depth = weight.k, next = Min(n + Layout<kBits>::kTileChannels, weight.n - 1);
  const uint8_t* ahead = weight.codes + next * (depth * kBits / 8);
  Floats totals[kTokens] = {};
  for (int64_t k = 0; k < depth; k += kDepth, chunks += kTokens) {
    __builtin_prefetch(ahead + k * kBits / 8);
    if constexpr (kWeights == Weights::kUnrounded) {
      Floats acc[kTokens];
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token) acc[token] = chunks[token].start;
#pragma GCC unroll 2
      for (int first = 0; first < kDepth / 8; first += kOctets) {
        decoder.ForEachField(k + 8 * first, [&](int octet, const Floats& fields) ALWAYS_INLINE {
#pragma GCC unroll 8
          for (int token = 0; token < kTokens; ++token) {
            acc[token] += chunks[token].octets[first + octet] * fields;
          }
        });
      }
      if (weight.zero_point) {
        const float share = decoder.ZeroPoint(k) * (1.0f / Layout<kBits>::kZero);
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) acc[token] += chunks[token].start * share;
      }
      const float scale = Widen(decoder.Scale(k));
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token) totals[token] += acc[token] * scale;
    } else {
#pragma GCC unroll 2
      for (int first = 0; first < kDepth / 8; first += kOctets) {
        decoder.template ForEachWeights<kWeights == Weights::kModest>(
            k + 8 * first, [&](int octet, const Floats& weights) ALWAYS_INLINE {
#pragma GCC unroll 8
              for (int token = 0; token < kTokens; ++token)
                totals[token] += chunks[token].octets[first + octet] * weights;
            });
      }
    }
  }
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    const Floats all = totals[token];
    sums[token * stride] =
        (all[0] + all[4]) + (all[1] + all[5]) + ((all[2] + all[6]) + (all[3] + all[7]));
  }
}

template <typename T, int kBits, int kDepth, int kTokens = kMostTokens>
void DotPanel(const PackedWeight& weight, const Panel& panel, Dots dots) {
  for (; dots.m >= kTokens; dots.m -= kTokens) {
    const auto chunks = Prepare<kBits, kDepth>(dots.in, kTokens, weight.k, dots.rounds);
    for (int64_t i = 0, n = panel.first_n; i < panel.n; ++i, ++n) {
      const auto dot = !dots.rounds || weight.k == 0
                           ? Dot<T, kBits, kDepth, kTokens, Weights::kUnrounded>
                       : ChannelDecoder<T, kBits>(weight, n).IsModest(0, weight.k)
                           ? Dot<T, kBits, kDepth, kTokens, Weights::kModest>
                           : Dot<T, kBits, kDepth, kTokens, Weights::kAny>;
      dot(weight, n, chunks.data(), dots.sums + i, panel.n);
    }
    dots.in += kTokens * weight.k, dots.sums += kTokens * panel.n;
  }
  if constexpr (kTokens > 1) DotPanel<T, kBits, kDepth, kTokens / 2>(weight, panel, dots);
}

}  // namespace

template <int kBits>
void Format<kBits>::DotOnCpu(int64_t matrix, const Panel& panel, const Dots& dots) const {
  DispatchHalf(dtype, [&](auto type) {
    using T = decltype(type);
    const auto dot = group_size == kLeastGroup ? DotPanel<T, kBits, kLeastGroup>
                                               : DotPanel<T, kBits, kTileDepth>;
    dot(Matrix(matrix), panel, dots);
  });
}

template void Int8::DotOnCpu(int64_t, const Panel&, const Dots&) const;
template void Int4::DotOnCpu(int64_t, const Panel&, const Dots&) const;

}  // namespace paddle_ext::weight_only
