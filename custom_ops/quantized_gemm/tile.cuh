// The tile of the fused mainloops, and what they need from a format.
//
// The mainloops compute the transposed product, out^T[width, tokens] = A @ in^T, where A is W^T in
// the forward and W in the backward. The weight is then the tensor cores' operand A, which comes
// from registers and so can be dequantized there. The tokens are the side that may be as short
// as 8.
//
// A tile's rows of A, 128 in most tiles, are fragments of 16 rows. Within a 16 x 16 fragment, lane
// l holds four registers of two values each, where row = l / 4 and pair = l % 4:
//
//                        depth 2 * pair, + 1     depth 8 + 2 * pair, + 1
//     half 0: row               a[0]                      a[2]
//     half 1: row + 8           a[1]                      a[3]
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
//
// A format's Decoder<Tile> makes one fragment's registers. It has:
//
//   Packed                               the Boxes of the weight that one stage holds. Its member
//                                        ForEachBox(weight, origin, copy) calls
//                                        copy(box, view, corner) for each of them.
//   Start(weight, origin, first_row)     begins a work tile, for rows [first_row, + 16) of A
//   Load(weight, origin, packed, chunk)  reads the packed codes for the stage's chunk-th 64 values
//                                        of the depth from shared memory
//   Decode(slice, a)                     dequantizes the slice-th 16 of those 64 into `a`
#pragma once

#include "quantized_gemm/box.cuh"
#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {

inline constexpr int kTileFragments = kTileWidth / 16;

// The first element of the weight that a stage holds.
struct Origin {
  int matrix, k, channel;
};

// A lane's place in the drawing above.
struct Lane {
  static DEVICE unsigned index() { return threadIdx.x % kWarp; }
  static DEVICE unsigned row() { return index() / 4; }
  static DEVICE unsigned pair() { return index() % 4; }
};

// Where a tile's sums go in `out`, which is all that store.cuh needs to know of a tile.
//
// An epilogue that takes two sums needs both in one lane. Its tile therefore has two sections: 64
// channels from the first half of the width, and the same 64 from the second. Half 0 of each
// fragment then lies in the first section, and half 1 in the second.
template <typename T_, int kSections_, int kTokens_, int kWidth_>
struct OutputTile {
  using T = T_;
  static constexpr int kSections = kSections_, kTokens = kTokens_, kWidth = kWidth_;
  static constexpr int kSectionWidth = kWidth / kSections;

  // One fragment's sums. Element 4 * i + 2 * half + j is for token 8 * i + 2 * pair + j.
  using Accumulators = float[kTokens / 2];

  static DEVICE bool IsBackward(const Problem& problem) { return problem.backward; }

  // The section that holds one half of a fragment, and where that half starts in the section.
  static HOST_DEVICE constexpr unsigned SectionOf(unsigned half) { return half % kSections; }
  static HOST_DEVICE constexpr unsigned OffsetOf(unsigned first_row, unsigned half) {
    return kSections == 1 ? first_row + 8 * half : first_row / 2;
  }

  // Where the octet-th half of the tile's fragments starts, in a weight of n channels.
  static DEVICE unsigned ChannelOf(unsigned octet, unsigned n) {
    return OffsetOf(octet / 2 * 16, octet % 2) + SectionOf(octet) * (n / 2);
  }

  // The first column of `out` that a fragment gives, and whether there is such a column.
  static DEVICE int ColumnOf(const WorkTile& work, unsigned first_row) {
    return work.across * kSectionWidth + OffsetOf(first_row, 0);
  }
  static DEVICE bool IsInside(const Problem& problem, const WorkTile& work, unsigned first_row) {
    return ColumnOf(work, first_row) < problem.width / kSections;
  }
};

// The kIndex-th tile of a mainloop, in one direction.
template <typename T, bool kBackward_, int kSums, Mainloop kMainloop_, int kIndex>
struct Tile
    : OutputTile<T, kSums, ShapeOf(kMainloop_, kIndex).tokens, ShapeOf(kMainloop_, kIndex).width> {
  static constexpr bool kBackward = kBackward_;
  static constexpr Mainloop kMainloop = kMainloop_;
  static constexpr TileShape kShape = ShapeOf(kMainloop, kIndex);
  static constexpr int kDepth = kShape.depth, kWarps = kShape.warps,
                       kBlocksPerSm = kShape.blocks_per_sm;
  static constexpr int kParts =
      kTileWidth / kShape.width;  // Of each step, for as many sets of warps.
  static constexpr int kChunks = kDepth / kChunk;
  // In a stage, each section holds kGroups chunks of K by kChannels of W.
  static constexpr int kGroups = (kBackward ? kShape.width : kDepth) / kChunk;
  static constexpr int kChannels = kBackward ? kDepth : Tile::kSectionWidth;
  static_assert(kSums == 1 || (kSums == 2 && !kBackward));

  static DEVICE bool IsBackward(const Problem&) { return kBackward; }

  static HOST_DEVICE Origin OriginOf(const WorkTile& work, int step) {
    const int along_width = work.across * Tile::kSectionWidth, along_depth = step * kDepth;
    return kBackward ? Origin{work.matrix, along_width, along_depth}
                     : Origin{work.matrix, along_depth, work.first_channel + along_width};
  }

  // Which part of each step this warp takes, and its place among the warps that do.
  static DEVICE unsigned Part() {
    return kParts > 1 ? Uniform(threadIdx.x / (kWarps / kParts * kWarp)) : 0;
  }
  static DEVICE unsigned WarpInPart() {
    return (kParts > 1 ? threadIdx.x % (kWarps / kParts * kWarp) : threadIdx.x) / kWarp;
  }
};

template <typename Kernel, typename Tile>
using DecoderOf = typename Kernel::Format::template Decoder<Tile>;

// Calls `body(work)` for each of this block's work tiles.
template <typename Tile, typename Kernel, typename Body>
DEVICE void ForEachWorkTile(const Kernel& kernel, const Plan& plan, Body body) {
  for (int index = blockIdx.x, count = kernel.scheduler.Count(plan); index < count;
       index += gridDim.x) {
    const WorkTile work = kernel.scheduler.At(kernel, plan, Tile::kTokens, index);
    if (work.first_step < work.end_step) body(work);
  }
}

// One step's operands in shared memory.
template <typename Kernel, typename Tile>
struct Stage {
  Box<2 * kChunk, Tile::kTokens> in[Tile::kChunks];
  typename DecoderOf<Kernel, Tile>::Packed packed;

  template <typename Copy>
  HOST_DEVICE void ForEachWeightBox(const Kernel& kernel, const WorkTile& work, int step,
                                    Copy copy) {
    packed.ForEachBox(kernel.weight, Tile::OriginOf(work, step), copy);
  }

  template <typename Copy>
  HOST_DEVICE void ForEachTokenBox(const Kernel& kernel, const WorkTile& work, int step,
                                   Copy copy) {
    UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      copy(in[chunk], View{kernel.in, 2 * kernel.depth, work.end_token},
           Corner{2 * (step * Tile::kDepth + chunk * kChunk), work.token});
    }
  }

  template <typename Copy>
  DEVICE void ForEachBox(const Kernel& kernel, const WorkTile& work, int step, Copy copy) {
    ForEachWeightBox(kernel, work, step, copy);
    ForEachTokenBox(kernel, work, step, copy);
  }
};

}  // namespace paddle_ext::quantized_gemm
