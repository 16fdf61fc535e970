// The end of a work tile: one fragment's accumulators go through the epilogue to `out`, or with
// split-K to the partial sums.
//
// The accumulators are transposed (tile.cuh): a lane holds two tokens of one column. movmatrix
// transposes each 8 x 8 block back, so that a lane holds adjacent columns of one token.
#pragma once

#include "quantized_gemm/tile.cuh"

namespace paddle_ext::quantized_gemm {

// One sum for each result. The two halves are 16 adjacent columns, so after a swap between
// neighbouring lanes, each stores 8 bytes and two lanes fill 16.
template <typename Tile, typename Kernel>
DEVICE void StoreSingles(const typename Tile::Accumulators& acc, const Kernel& kernel,
                         const WorkTile& work, int column) {
  using T = typename Tile::T;
  const int width = kernel.width, odd = Lane::pair() % 2, token = work.token + Lane::row();
  const auto low = kernel.epilogue.template At<T>(work.matrix, column + Lane::row(), width);
  const auto high = kernel.epilogue.template At<T>(work.matrix, column + Lane::row() + 8, width);
  const int tokens_left = work.end_token - token;
  T* out = static_cast<T*>(kernel.out) + int64_t{token} * width + column + odd * 8 +
           Lane::pair() / 2 * 4;
#pragma unroll
  for (int ahead = 0; ahead < Tile::kTokens; ahead += 8, out += 8 * width) {
    const int i = ahead / 2;
    const uint32_t left = TransposeMatrix(NarrowPair<T>(low({acc[i]}), low({acc[i + 1]})));
    const uint32_t right = TransposeMatrix(NarrowPair<T>(high({acc[i + 2]}), high({acc[i + 3]})));
    const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
    StoreIf(ahead < tokens_left, out, odd ? uint2{other, right} : uint2{left, other});
  }
}

// Two sums for each result. The two halves together make 8 columns.
template <typename Tile, typename Kernel>
DEVICE void StorePairs(const typename Tile::Accumulators& acc, const Kernel& kernel,
                       const WorkTile& work, int column) {
  using T = typename Tile::T;
  const int width = kernel.width / 2, token = work.token + Lane::row();
  const auto finish = kernel.epilogue.template At<T>(work.matrix, column + Lane::row(), 2 * width);
  T* out = static_cast<T*>(kernel.out) + int64_t{token} * width + column + 2 * Lane::pair();
#pragma unroll
  for (int ahead = 0; ahead < Tile::kTokens; ahead += 8) {
    const int i = ahead / 2;
    const uint32_t pair = TransposeMatrix(
        NarrowPair<T>(finish({acc[i], acc[i + 2]}), finish({acc[i + 1], acc[i + 3]})));
    if (token + ahead < work.end_token) {
      *reinterpret_cast<uint32_t*>(out + int64_t{ahead} * width) = pair;
    }
  }
}

// `partials` is [splits, m, width].
template <typename Tile>
DEVICE void StorePartials(const typename Tile::Accumulators& acc, const Problem& problem,
                          const WorkTile& work, int column, float* partials) {
  const int width = problem.width, token = work.token + 2 * Lane::pair();
  const int tokens_left = work.end_token - token, half_gap = Tile::kSections == 1 ? 8 : width / 2;
  partials += (work.split * problem.m + token) * width + column + Lane::row();
#pragma unroll
  for (int i = 0; i < Tile::kTokens / 2; ++i) {
    const int ahead = i / 4 * 8 + i % 2;
    if (ahead < tokens_left) partials[int64_t{ahead} * width + i % 4 / 2 * half_gap] = acc[i];
  }
}

template <typename Tile, typename Kernel>
DEVICE void Store(const typename Tile::Accumulators& acc, const Kernel& kernel,
                  const WorkTile& work, int first_row, float* partials) {
  const int column = work.across * Tile::kSectionWidth + Tile::OffsetOf(first_row, 0);
  if (column >= kernel.width / Tile::kSections) return;
  if (Kernel::Scheduler::kSplits && partials) {
    StorePartials<Tile>(acc, kernel, work, column, partials);
  } else if constexpr (Tile::kSections == 1) {
    StoreSingles<Tile>(acc, kernel, work, column);
  } else {
    StorePairs<Tile>(acc, kernel, work, column);
  }
}

}  // namespace paddle_ext::quantized_gemm
