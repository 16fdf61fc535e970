// The fused mainloop for the forward of up to 16 tokens, as in decoding: out^T = A @ in^T, with A
// dequantized in registers (tile.cuh).
//
// Such a product takes a few microseconds, so its start and its end count as much as its bytes. The
// codes therefore go straight from global memory to registers, and no sum leaves its thread block.
// A block has one to four fragments of channels, and its warps take the steps along K in turn. The
// planner gives it as many warps as let the SMs share the blocks evenly. The order of k within an
// mma.sync does not matter as long as both operands have the same, so a lane takes whatever k lie
// together in memory, and needs no other lane's values.
//
// The kernel starts while the one before it is still running, and prefetches its first codes into
// L2. That is safe even if the earlier kernel is writing them, because L2 is coherent.
//
// The format has a class Reader<Tile>. A lane has two rows of each fragment, numbered from 0.
//
//   kStepDepth                          the values of k in a step
//   RowOf(row)                          where that row lies in the tile
//   Prefetch(weight, origin, depth)     called by every thread of the block, for one matrix
//   Reader(weight, origin, k, stride)   for the steps at k, k + stride, ...; it reads no memory
//   Next()                              loads the lane's Piece of the next of those steps
//   LoadTokens(in, left, b)             loads its part of a token, which has `left` more values
//   Decode(piece, row, pair)            the two weights that meet b[pair]
//
// A Reader with kLevels never forms the weights, which are thus not rounded to T. Its step is one
// group, its Decode gives level + Offset(pair), and the sums are corrected in fp32:
//
//   sum += LocalScale(piece, row) * (dot(level + offset, in) - dot(offset, in))
//
// At the end they are multiplied by SuperScale(row). It also has Start(), which loads what it needs
// of each channel, and Reorder(b), which puts a token's values in Decode's order.
#pragma once

#include "common/launch.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

template <typename Kernel, typename Tile>
inline constexpr DirectLimits kDirectLimits = DirectLimitsOf(Tile::kShape, Kernel::Cost(false));

template <typename Kernel, typename Tile>
class DirectBlock {
  using T = typename Tile::T;
  using Reader = typename Kernel::Format::template Reader<Tile>;
  using Piece = typename Reader::Piece;
  static constexpr int kFragments = Tile::kWidth / 16, kOctets = Tile::kTokens / 8;
  static constexpr int kStepDepth = Reader::kStepDepth, kPairs = kStepDepth / 8;
  static_assert(kStepDepth == Kernel::Cost(false).step_depth &&
                Reader::kLevels == Kernel::Cost(false).has_levels);
  using OperandB = uint32_t[kOctets][kPairs];
  using Accumulators = typename Tile::Accumulators;

 public:
  using Sums = float2[kOctets][Tile::kWidth][4];  // One warp's, in shared memory.

  // A tile that would cross the edge moves back, and stores only what no other tile does.
  DEVICE DirectBlock(const Kernel& kernel, const WorkTile& work)
      : kernel_(kernel),
        work_(work),
        stride_(blockDim.x / kWarp * kStepDepth),
        wanted_(work.across * Tile::kWidth),
        first_row_(min(wanted_, static_cast<int>(kernel.width) - Tile::kWidth)) {
    work_.across = 0;
  }

  DEVICE void Prefetch(int depth) const { Reader::Prefetch(kernel_.weight, origin(), depth); }

  DEVICE void Multiply(Sums& sums) const {
    const int k = threadIdx.x / kWarp * kStepDepth;
    Reader reader(kernel_.weight, origin(), k, stride_);
    Accumulators acc[kFragments] = {};
    WaitForPreviousKernel();
    if constexpr (kDirectLimits<Kernel, Tile>.blocks_per_sm > 1) {
      MultiplyInTurn(reader, k, acc);
    } else {
      MultiplyAhead(reader, k, acc);
    }
#pragma unroll
    for (int row = 0; row < 2 * kFragments; ++row) {
      float scale = 1;
      if constexpr (Reader::kLevels) scale = reader.SuperScale(row);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float* own = acc[row / 2] + 4 * octet + row % 2 * 2;
        sums[octet][Reader::RowOf(row)][Lane::pair()] = {own[0] * scale, own[1] * scale};
      }
    }
  }

  // The first warps each add up one fragment's sums, and store the results.
  DEVICE void Finish(const Sums* sums) const {
    const int warps = blockDim.x / kWarp;
#pragma unroll 1
    for (int row = threadIdx.x / kWarp * 16; row < Tile::kWidth; row += warps * 16) {
      if (first_row_ + row < wanted_) continue;
      Accumulators whole = {};
#pragma unroll 4
      for (int warp = 0; warp < warps; ++warp) {
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i) {
          const float2 part = sums[warp][i / 2][row + i % 2 * 8 + Lane::row()][Lane::pair()];
          whole[2 * i] += part.x, whole[2 * i + 1] += part.y;
        }
      }
      AddUpdate<Tile>(whole, kernel_, work_, first_row_ + row);
      StoreResults<Tile>(whole, kernel_, kernel_.epilogue, work_, first_row_ + row);
    }
  }

 private:
  DEVICE Origin origin() const {
    return {work_.matrix, 0, work_.first_channel + int(Tile::OffsetOf(first_row_, 0))};
  }

  DEVICE void LoadTokens(int k, OperandB& b) const {
    const int depth = kernel_.depth, token = work_.token + Lane::row();
    const T* in = static_cast<const T*>(kernel_.in) + int64_t{token} * depth;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int left = token + 8 * octet < work_.end_token ? depth - k : 0;
      Reader::LoadTokens(in + (8 * octet * depth + k), left, b[octet]);
    }
  }

  // With few registers, an SM holds enough warps to hide the wait for each step's tokens.
  DEVICE void MultiplyInTurn(Reader& reader, int k, Accumulators (&acc)[kFragments]) const {
    const int depth = kernel_.depth;
    constexpr int kTurns = 2 / kFragments;
    Piece pieces[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (k + turn * stride_ < depth) pieces[turn] = reader.Next();
    }
#pragma unroll 1
    while (k < depth) {
#pragma unroll
      for (int turn = 0; turn < kTurns && k < depth; ++turn, k += stride_) {
        OperandB b;
        LoadTokens(k, b);
        MultiplyStep(reader, pieces[turn], b, acc);
        if (k + kTurns * stride_ < depth) pieces[turn] = reader.Next();
      }
    }
  }

  // A warp that waits for one load waits for all that it has begun. So it takes over everything
  // that a step needs, and only then begins the loads of the next.
  DEVICE void MultiplyAhead(Reader& reader, int k, Accumulators (&acc)[kFragments]) const {
    const int depth = kernel_.depth;
    Piece next;
    OperandB next_b;
    if (k < depth) next = reader.Next();
    LoadTokens(k, next_b);
    if constexpr (Reader::kLevels) reader.Start();
#pragma unroll 1
    for (; k < depth; k += stride_) {
      const Piece piece = next;
      OperandB b;
      memcpy(b, next_b, sizeof(b));
      if constexpr (Reader::kLevels) {
#pragma unroll
        for (auto& token : b) Reader::Reorder(token);
      }
      if (k + stride_ < depth) next = reader.Next();
      LoadTokens(k + stride_, next_b);
      MultiplyStep(reader, piece, b, acc);
    }
  }

  // sums += a @ b, where `operand(half, pair)` gives the registers of a.
  template <typename OperandA>
  static DEVICE void MultiplyFragment(OperandA operand, const OperandB& b, Accumulators& sums) {
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += 2) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = operand(i % 2, pair + i / 2);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) Mma<T>(sums + 4 * octet, a, b[octet] + pair);
    }
  }

  static DEVICE void MultiplyStep(const Reader& reader, const Piece& piece, const OperandB& b,
                                  Accumulators (&acc)[kFragments]) {
    Accumulators offsets = {};
    if constexpr (Reader::kLevels) {
      const auto minus_offset = [](int, int pair) {
        return Pairs<T>::kSign | Pairs<T>::Integer(Reader::Offset(pair));
      };
      if constexpr (Reader::Offset(0) > 0) MultiplyFragment(minus_offset, b, offsets);
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const auto decode = [&](int half, int pair) {
        return reader.Decode(piece, 2 * f + half, pair);
      };
      if constexpr (Reader::kLevels) {
        Accumulators unscaled;
        memcpy(unscaled, offsets, sizeof(unscaled));
        MultiplyFragment(decode, b, unscaled);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) {
          acc[f][i] += unscaled[i] * reader.LocalScale(piece, 2 * f + i % 4 / 2);
        }
      } else {
        MultiplyFragment(decode, b, acc[f]);
      }
    }
  }

  const Kernel& kernel_;
  WorkTile work_;
  int stride_, wanted_, first_row_;
};

// One matrix has a block for each tile. Groups have a list of tiles, from an earlier kernel.
template <typename Kernel, typename Tile>
__global__ void __launch_bounds__((kDirectLimits<Kernel, Tile>.warps * kWarp),
                                  (kDirectLimits<Kernel, Tile>.blocks_per_sm))
    DirectMainloop(const __grid_constant__ Kernel kernel, const __grid_constant__ Plan plan) {
  using Block = DirectBlock<Kernel, Tile>;
  extern __shared__ __align__(1024) uint8_t shared[];
  auto* sums = reinterpret_cast<typename Block::Sums*>(shared);
  const auto run = [&](const Block& block) {
    block.Multiply(sums[threadIdx.x / kWarp]);
    __syncthreads();
    block.Finish(sums);
  };
  LetNextKernelStart();
  if constexpr (Kernel::kServesLayers) {
    const Block block(kernel,
                      {0, 0, int(kernel.m), int(blockIdx.x), 0, 0, -1, kernel.first_channel});
    block.Prefetch(plan.prefetched_depth);
    run(block);
  } else {
    WaitForPreviousKernel();
    for (int index = blockIdx.x; index < kernel.scheduler.Count(plan); index += gridDim.x) {
      run(Block(kernel, kernel.scheduler.At(kernel, plan, Tile::kTokens, index)));
      __syncthreads();
    }
  }
}

template <typename Tile, typename Kernel>
Status LaunchDirect(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  const int bytes = plan.warps * sizeof(typename DirectBlock<Kernel, Tile>::Sums);
  const Grid grid{plan.blocks, plan.warps * kWarp, bytes, 1, Start::kEarly};
  return LaunchKernel(DirectMainloop<Kernel, Tile>, grid, queue, kernel, plan);
}

}  // namespace paddle_ext::quantized_gemm
