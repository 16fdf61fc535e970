// What the fused kernels share: the split of work, and the way from accumulators to the result.
//
// They compute the transposed product, out^T[columns, tokens] = A @ in^T, so that the weight is the
// operand that lives in registers and the tokens are the side that may be short. A is W^T going
// forward and W going backward.
//
// A format is a class F, derived from a Tile, whose objects each decode 16 rows of A:
//   Gemm                                  its argument struct, derived from Product
//   Packed                                the Boxes of the weight in one stage
//   ForEachBox(gemm, part, step, packed, copy)   calls copy(box, view, corner) for each of them
//   Start(gemm, part, column)             begins a part; `column` counts within the tile
//   Load(gemm, part, step, packed, chunk) turns to 64 of the stage's depth
//   Decode(slice, a)                      makes the 16 x 16 fragment for the slice-th 16 of those
#pragma once

#include "fused/box.cuh"
#include "fused/plan.h"

namespace paddle_ext {

// One tile of the result, over steps [first_step, end_step) of the depth.
struct Part {
  int token, end_token, column, split, first_step, end_step;
  int expert = 0;
};

// A lane's place in a fragment. It holds rows `row` and 8 more, at depths 2 * `pair` and the next,
// and again 8 later. Register i is the one for row + 8 * (i % 2) and depth + 8 * (i / 2).
struct Lane {
  static DEVICE unsigned index() { return threadIdx.x % kWarp; }
  static DEVICE unsigned row() { return index() / 4; }
  static DEVICE unsigned pair() { return index() % 4; }
};

template <typename T_, bool kBackward_, int kTokens_, int kDepth_, int kWarps_, int kBlocksPerSm_>
struct Tile {
  using T = T_;
  static constexpr bool kBackward = kBackward_;
  static constexpr int kTokens = kTokens_, kDepth = kDepth_, kWarps = kWarps_,
                       kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kChunks = kDepth / kChunk, kFragments = kTileColumns / 16 / kWarps;
  // The part of W[k, n] in a stage: kGroups chunks of k by kChannels.
  static constexpr int kGroups = (kBackward ? kTileColumns : kDepth) / kChunk;
  static constexpr int kChannels = kBackward ? kDepth : kTileColumns;

  // One fragment's: the same two columns for tokens 2 * pair and the next, of each 8.
  using Accumulators = float[kTokens / 2];

  static HOST_DEVICE int FirstK(const Part& part, int step) {
    return kBackward ? part.column : step * kDepth;
  }
  static HOST_DEVICE int FirstChannel(const Part& part, int step) {
    return kBackward ? step * kDepth : part.column;
  }

  static DEVICE int Parts(const Product&, const ProductPlan& plan) { return plan.parts(); }

  // Neighbouring parts share their tokens, so the weight stays in L2 and `in` streams through.
  static DEVICE Part PartAt(const Product& product, const ProductPlan& plan, unsigned index) {
    const int across = index % plan.tiles_across, rest = index / plan.tiles_across;
    const int token = rest / plan.splits * kTokens, split = rest % plan.splits;
    return {token, static_cast<int>(product.m),      across * kTileColumns,
            split, plan.steps * split / plan.splits, plan.steps * (split + 1) / plan.splits};
  }

  // With several splits, the sums go to partials[splits, m, width].
  static DEVICE void Store(const Accumulators& acc, const Product& product, const Part& part,
                           int column, float* partials) {
    column += part.column;
    if (column >= product.width) return;
    if (partials) {
      return StoreSums(acc, product, part,
                       partials + part.split * product.m * product.width + column);
    }
    const T* bias = static_cast<const T*>(product.bias) + column + Lane::row();
    const float low = product.bias ? Widen(bias[0]) : 0, high = product.bias ? Widen(bias[8]) : 0;
    StoreResults(product, part, column, 8,
                 [&](int i) { return acc[i] + (i % 4 < 2 ? low : high); });
  }

 protected:
  // Rounds `value(i)` for each accumulator i. The fragment's lower half lies `gap` columns on.
  // After a transpose and a swap between neighbours, two lanes hold 16 bytes of a token.
  template <typename Value>
  static DEVICE void StoreResults(const Product& product, const Part& part, int column, int gap,
                                  Value value) {
    const int odd = Lane::pair() % 2, token = part.token + Lane::row();
    const int width = product.width, tokens_left = part.end_token - token;
    T* out = static_cast<T*>(product.out) + int64_t{token} * width + column + odd * gap +
             Lane::pair() / 2 * 4;
#pragma unroll
    for (int ahead = 0; ahead < kTokens; ahead += 8, out += 8 * width) {
      const int i = ahead / 2;
      const uint32_t left = TransposeMatrix(NarrowPair<T>(value(i), value(i + 1)));
      const uint32_t right = TransposeMatrix(NarrowPair<T>(value(i + 2), value(i + 3)));
      const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
      StoreIf(ahead < tokens_left, out, odd ? uint2{other, right} : uint2{left, other});
    }
  }

 private:
  static DEVICE void StoreSums(const Accumulators& acc, const Product& product, const Part& part,
                               float* sums) {
    const int token = part.token + 2 * Lane::pair();
    const int width = product.width, tokens_left = part.end_token - token;
    sums += int64_t{token} * width + Lane::row();
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int ahead = i / 4 * 8 + i % 2;
      if (ahead < tokens_left) sums[int64_t{ahead} * width + i % 4 / 2 * 8] = acc[i];
    }
  }
};

// What a step multiplies.
template <typename F>
struct Stage {
  Box<2 * kChunk, F::kTokens> in[F::kChunks];
  typename F::Packed packed;

  template <typename Copy>
  HOST_DEVICE void ForEachBox(const typename F::Gemm& gemm, const Part& part, int step, Copy copy) {
    F::ForEachBox(gemm, part, step, packed, copy);
    UNROLL
    for (int chunk = 0; chunk < F::kChunks; ++chunk) {
      copy(in[chunk], View{gemm.in, 2 * gemm.depth, part.end_token},
           Corner{2 * (step * F::kDepth + chunk * kChunk), part.token});
    }
  }
};

}  // namespace paddle_ext
