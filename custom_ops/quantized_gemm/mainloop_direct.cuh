// The fused mainloop for the forward of up to 16 tokens, as in decoding, on a format that stores a
// channel's codes together: out^T = A @ in^T, with A dequantized in registers (tile.cuh).
//
// Such a product takes a few microseconds, so its start and its end count as much as its bytes. The
// codes therefore go straight from global memory to registers, and no sum leaves its thread block.
// A team of up to 16 warps shares one or two fragments of channels, and its warps take the steps
// along K in turn. In a step, lane (row, pair) reads one piece, 16 bytes of adjacent k, from each
// of its channels, and the same k of tokens `row` and `row + 8`. The order of k within an mma.sync
// does not matter as long as both operands have the same, so no lane needs another's values.
//
//                 pair 0     pair 1     pair 2     pair 3
//     step s      piece 4s   4s + 1     4s + 2     4s + 3
//
// The kernel starts while the one before it is still running, and prefetches its first codes into
// L2. That is safe even if the earlier kernel is writing them, because L2 is coherent.
//
// The format has a class Reader<T>, with:
//
//   kPieceDepth                              the values of k in a piece
//   Reader(weight, channel)                  for that channel and those 8, 16 and 24 further on
//   Load(k, further)                         returns the Piece that starts at k
//   Decode(piece, i)                         the weights of the piece's k = 2i and 2i + 1
//   Prefetch(weight, first, channels, bytes) called by every thread of the block
#pragma once

#include "common/launch.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

template <typename Kernel, typename Tile, int kFragments>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocksPerSm)
    DirectMainloop(const __grid_constant__ Kernel kernel, int team_log2) {
  using T = typename Tile::T;
  using Reader = typename Kernel::Format::template Reader<T>;
  constexpr int kPieceDepth = Reader::kPieceDepth, kStepDepth = 4 * kPieceDepth;
  constexpr int kOctets = Tile::kTokens / 8, kVectors = kPieceDepth / 8;
  constexpr int kInFlight = 2 * kOctets / kFragments, kPrefetchBytes = 16 << 10;
  __shared__ float4 sums[Tile::kWarps][kFragments][kOctets][kWarp];
  const int depth = kernel.depth, width = kernel.width, team = 1 << team_log2;
  const int warp = threadIdx.x / kWarp, member = warp & (team - 1);
  const int channels = 16 * kFragments * (Tile::kWarps >> team_log2), first = blockIdx.x * channels;
  LetNextKernelStart();
  Reader::Prefetch(kernel.weight, kernel.first_channel + first, min(channels, width - first),
                   kPrefetchBytes);

  // A team or a piece that lies past the edge reads the last one again, and counts for nothing.
  const int wanted = first + 16 * kFragments * (warp >> team_log2);
  const int channel = min(wanted, width - 16 * kFragments), stride = team * kStepDepth;
  const Reader reader(kernel.weight, kernel.first_channel + channel + Lane::row());
  const int lane_k = Lane::pair() * kPieceDepth;
  const T* token = static_cast<const T*>(kernel.in) + Lane::row() * depth + lane_k;
  const int tokens_left = static_cast<int>(kernel.m) - Lane::row();
  typename Reader::Piece pieces[kInFlight][2 * kFragments];
  const auto load = [&](int slot, int k) {
    if (k >= depth) return;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      pieces[slot][i] = reader.Load(min(k + lane_k, depth - kPieceDepth), 8 * i);
    }
  };
  WaitForPreviousKernel();
#pragma unroll
  for (int slot = 0; slot < kInFlight; ++slot) load(slot, member * kStepDepth + slot * stride);

  typename Tile::Accumulators acc[kFragments] = {};
#pragma unroll 1
  for (int k = member * kStepDepth; k < depth;) {
#pragma unroll
    for (int slot = 0; slot < kInFlight && k < depth; ++slot, k += stride) {
      Integers<uint32_t, 4> b[kOctets][kVectors] = {};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (k + lane_k >= depth || 8 * octet >= tokens_left) continue;
#pragma unroll
        for (int i = 0; i < kVectors; ++i)
          b[octet][i] = b[octet][i].Load(token + 8 * octet * depth + k + 8 * i);
      }
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
#pragma unroll
        for (int pair = 0; pair < kPieceDepth / 2; pair += 2) {
          uint32_t a[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            a[i] = reader.Decode(pieces[slot][2 * f + i % 2], pair + i / 2);
          }
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            Mma<T>(acc[f] + 4 * octet, a, b[octet][pair / 4].at + pair % 4);
          }
        }
      }
      load(slot, k + kInFlight * stride);
    }
  }

#pragma unroll
  for (int i = 0; i < kFragments * kOctets; ++i) {
    const float* own = acc[i / kOctets] + i % kOctets * 4;
    sums[warp][i / kOctets][i % kOctets][Lane::index()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  const int column = channel + 16 * member;
  if (member >= kFragments || column < wanted) return;
  typename Tile::Accumulators whole = {};
#pragma unroll 4
  for (int other = 0; other < team; ++other) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float4 part = sums[warp - member + other][member][octet][Lane::index()];
      float* total = whole + 4 * octet;
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
  }
  const WorkTile work{0, 0, static_cast<int>(kernel.m)};
  AddUpdate<Tile>(whole, kernel, work, column);
  StoreResults<Tile>(whole, kernel, kernel.epilogue, work, column);
}

template <typename Tile, int kFragments, typename Kernel>
Status LaunchDirect(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  const Grid grid{plan.blocks, Tile::kWarps * kWarp, 0, 1, Start::kEarly};
  return LaunchKernel(DirectMainloop<Kernel, Tile, kFragments>, grid, queue, kernel,
                      plan.team_log2);
}

}  // namespace paddle_ext::quantized_gemm
