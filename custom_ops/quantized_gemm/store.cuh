// The end of a work tile: one fragment's accumulators go through the epilogue to `out`, or for
// part of a split tile to the partial sums.
//
// The accumulators are transposed (tile.cuh): a lane holds two tokens of one column. movmatrix
// transposes each 8 x 8 block back, so that a lane holds adjacent columns of one token.
#pragma once

#include "quantized_gemm/tile.cuh"

namespace paddle_ext::quantized_gemm {

// Stores result(octet) for each octet of tokens, joined with what `out` holds. The loads of a batch
// are all in flight before its first store.
template <typename Tile, typename T, typename Result>
DEVICE void StoreOnto(const Problem& problem, const LowRankUpdate& epilogue, T* out,
                      int tokens_left, Result result) {
  constexpr int kOctets = Tile::kTokens / 8, kBatch = Min(kOctets, 16);
  const bool backward = Tile::IsBackward(problem);
  const int stride = 8 * problem.width;
#pragma unroll
  for (int first = 0; first < kOctets; first += kBatch) {
    Vector<T, 4> held[kBatch] = {};
    const T* from = out;
#pragma unroll
    for (int octet = first; octet < Min(first + kBatch, kOctets); ++octet, from += stride) {
      if (8 * octet < tokens_left) held[octet - first] = Vector<T, 4>::Load(from);
    }
#pragma unroll
    for (int octet = first; octet < Min(first + kBatch, kOctets); ++octet, out += stride) {
      const auto own = BitCast<Vector<T, 4>>(result(octet));
      const auto joined = Vector<T, 4>::From(
          [&](int i) { return epilogue.Onto(backward, held[octet - first][i], own[i]); });
      StoreIf(8 * octet < tokens_left, out, BitCast<uint2>(joined));
    }
  }
}

// One sum for each result. The two halves are 16 adjacent columns, so after a swap between
// neighbouring lanes, each stores 8 bytes and two lanes fill 16.
template <typename Tile, typename Epilogue>
DEVICE void StoreSingles(const typename Tile::Accumulators& acc, const Problem& problem,
                         const Epilogue& epilogue, const WorkTile& work, int column) {
  using T = typename Tile::T;
  const int width = problem.width, odd = Lane::pair() % 2, token = work.token + Lane::row();
  const auto low = epilogue.template At<T>(work.matrix, column + Lane::row(), width);
  const auto high = epilogue.template At<T>(work.matrix, column + Lane::row() + 8, width);
  const int tokens_left = work.end_token - token;
  T* out = static_cast<T*>(problem.out) + int64_t{token} * width + column + odd * 8 +
           Lane::pair() / 2 * 4;
  const auto result = [&](int octet) {
    const int i = 4 * octet;
    const uint32_t left = TransposeMatrix(NarrowPair<T>(low({acc[i]}), low({acc[i + 1]})));
    const uint32_t right = TransposeMatrix(NarrowPair<T>(high({acc[i + 2]}), high({acc[i + 3]})));
    const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
    return odd ? uint2{other, right} : uint2{left, other};
  };
  if constexpr (kHasUpdate<Epilogue>) {
    if (epilogue.onto_out) return StoreOnto<Tile>(problem, epilogue, out, tokens_left, result);
  }
#pragma unroll
  for (int octet = 0; octet < Tile::kTokens / 8; ++octet, out += 8 * width) {
    StoreIf(8 * octet < tokens_left, out, result(octet));
  }
}

// Two sums for each result. The two halves together make 8 columns.
template <typename Tile, typename Epilogue>
DEVICE void StorePairs(const typename Tile::Accumulators& acc, const Problem& problem,
                       const Epilogue& epilogue, const WorkTile& work, int column) {
  using T = typename Tile::T;
  const int width = problem.width / 2, token = work.token + Lane::row();
  const auto finish = epilogue.template At<T>(work.matrix, column + Lane::row(), 2 * width);
  T* out = static_cast<T*>(problem.out) + int64_t{token} * width + column + 2 * Lane::pair();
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

template <typename Tile, typename Epilogue>
DEVICE void StoreResults(const typename Tile::Accumulators& acc, const Problem& problem,
                         const Epilogue& epilogue, const WorkTile& work, int first_row) {
  if (!Tile::IsInside(problem, work, first_row)) return;
  if constexpr (Tile::kSections == 1) {
    StoreSingles<Tile>(acc, problem, epilogue, work, Tile::ColumnOf(work, first_row));
  } else {
    StorePairs<Tile>(acc, problem, epilogue, work, Tile::ColumnOf(work, first_row));
  }
}

// The partial sums are float4[slot][octet of tokens][fragment][lane], just as the lanes hold them.
DEVICE unsigned PartialIndex(unsigned slot, unsigned tokens, unsigned fragment, unsigned octet) {
  return ((slot * (tokens / 8) + octet) * kTileFragments + fragment) * kWarp + Lane::index();
}

template <typename Tile>
DEVICE void StorePartials(const typename Tile::Accumulators& acc, const WorkTile& work,
                          int first_row, float4* partials) {
#pragma unroll
  for (int octet = 0; octet < Tile::kTokens / 8; ++octet) {
    if (work.token + 8 * octet >= work.end_token) break;
    Vector<float, 4>::From([&](int i) {
      return acc[4 * octet + i];
    }).Store(partials + PartialIndex(work.slot, Tile::kTokens, first_row / 16, octet));
  }
}

// Adds the sums of a narrow tile's second part to its first's, and returns whether this warp now
// has them. They pass through the ring of stages, which no copy may be filling.
template <typename Tile, int kCount>
DEVICE bool SumOverParts(float (&acc)[kCount], void* stages) {
  if constexpr (Tile::kParts > 1) {
    constexpr int kThreads = Tile::kWarps * kWarp;
    auto* sums = static_cast<Vector<float, 4>*>(stages) + threadIdx.x % (kThreads / 2);
    SyncNamed(1, kThreads);  // No warp reads the ring any more.
#pragma unroll
    for (int i = 0; i < kCount / 4 && Tile::Part() == 1; ++i) {
      sums[i * kThreads / 2] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
    }
    SyncNamed(1, kThreads);
    if (Tile::Part() == 1) return false;
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const auto other = sums[i * kThreads / 2];
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[4 * i + j] += other[j];
    }
  }
  return true;
}

// The update that a work tile must add to its sums. Of a split tile's parts, the first adds it.
template <typename Kernel>
DEVICE LowRank UpdateOf(const Kernel& kernel, const WorkTile& work) {
  if constexpr (kHasUpdate<typename Kernel::Epilogue>) {
    if (work.first_step == 0) return kernel.epilogue.update;
  }
  return {};
}

// The fragment of operand A that holds ranks [first, first + 16) of the update's right factor.
template <typename Tile>
DEVICE void LoadUpdateFragment(uint32_t (&a)[4], const Problem& problem, const LowRank& update,
                               const WorkTile& work, int first_row, int first) {
  const int pairs = update.rank / 2, width = problem.width;
  const int column = work.matrix * width + min(Tile::ColumnOf(work, first_row), width - 16);
  const uint32_t* right = static_cast<const uint32_t*>(update.right) +
                          int64_t{column + Lane::row()} * pairs + first / 2 + Lane::pair();
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = right[i % 2 * 8 * pairs + i / 2 * 4];
}

// acc += right @ left^T with mma.sync, as further steps along the depth. Both factors are small and
// in L2, so the fragments come straight from there.
template <typename Tile, typename Kernel>
DEVICE void AddUpdate(typename Tile::Accumulators& acc, const Kernel& kernel, const WorkTile& work,
                      int first_row) {
  const LowRank update = UpdateOf(kernel, work);
  const int pairs = update.rank / 2, last = work.end_token - 1 - work.token;
  const uint32_t* left =
      static_cast<const uint32_t*>(update.left) + int64_t{work.token} * pairs + Lane::pair();
#pragma unroll 1
  for (int first = 0; first < 2 * pairs; first += 16, left += 8) {
    uint32_t a[4];
    LoadUpdateFragment<Tile>(a, kernel, update, work, first_row, first);
#pragma unroll
    for (int octet = 0; octet < Tile::kTokens / 8; ++octet) {
      const uint32_t* token = left + min(8 * octet + int(Lane::row()), last) * pairs;
      const uint32_t b[2] = {token[0], token[4]};
      Mma<typename Tile::T>(acc + 4 * octet, a, b);
    }
  }
}

template <typename Tile, typename Kernel>
DEVICE void Store(const typename Tile::Accumulators& acc, const Kernel& kernel,
                  const WorkTile& work, int first_row, float4* partials) {
  if (!Tile::IsInside(kernel, work, first_row)) return;
  if (Kernel::Scheduler::kSplits && work.slot >= 0) {
    StorePartials<Tile>(acc, work, first_row, partials);
  } else {
    StoreResults<Tile>(acc, kernel, kernel.epilogue, work, first_row);
  }
}

}  // namespace paddle_ext::quantized_gemm
