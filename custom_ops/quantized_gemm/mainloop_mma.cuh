// The fused mainloop for sm_80 and up: out^T = A @ in^T, with A dequantized in registers
// (tile.cuh).
//
// A block computes one work tile. All its threads fill a ring of stages with cp.async. Each warp
// owns one or two fragments of A, and multiplies them by all the tile's tokens with mma.sync.
#pragma once

#include "common/launch.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

// Starts the copy of a box, 16 bytes a thread at a time.
template <int kThreads, typename Box>
DEVICE void FetchBox(Box& box, const View& view, const Corner& corner) {
  constexpr int kAcross = Box::kBytes / kVectorBytes, kVectors = sizeof(box.bytes) / kVectorBytes;
#pragma unroll
  for (int first = 0; first < kVectors; first += kThreads) {
    const unsigned index = first + threadIdx.x, line = index / kAcross;
    if (index >= kVectors) break;
    const int offset = index % kAcross * kVectorBytes, byte = corner.byte + offset;
    const int row = corner.row + line % Box::kRows, plane = corner.plane + line / Box::kRows;
    const bool inside = byte < view.bytes && row < view.rows && plane < view.planes;
    const int64_t from = inside ? plane * view.plane_stride + row * view.row_stride + byte : 0;
    CopyAsync<16>(const_cast<uint8_t*>(box.At(line, offset)),
                  static_cast<const char*>(view.data) + from, inside ? 16 : 0);
  }
}

template <typename Kernel, typename Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocksPerSm)
    MmaMainloop(const __grid_constant__ Kernel kernel, Plan plan, float4* partials) {
  using T = typename Tile::T;
  using Stage = Stage<Kernel, Tile>;
  constexpr int kFragments = kTileFragments / Tile::kWarps;
  extern __shared__ __align__(1024) uint8_t shared[];
  if (blockIdx.x >= kernel.scheduler.Count(plan)) return;
  const WorkTile work = kernel.scheduler.At(kernel, plan, Tile::kTokens, blockIdx.x);
  if (work.first_step >= work.end_step) return;
  const auto stage_of = [&](unsigned step) -> auto& {
    return reinterpret_cast<Stage*>(shared)[step % kMmaStages];
  };
  const auto first_row = [](int f) { return (threadIdx.x / kWarp * kFragments + f) * 16; };
  DecoderOf<Kernel, Tile> decoders[kFragments];
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    decoders[f].Start(kernel.weight, Tile::OriginOf(work, work.first_step), first_row(f));
  }
  typename Tile::Accumulators acc[kFragments] = {};

  // The first kMmaStages - 1 iterations only fill the ring.
#pragma unroll 1
  for (int step = work.first_step - (kMmaStages - 1); step < work.end_step; ++step) {
    const int ahead = step + kMmaStages - 1;
    WaitForCopies<kMmaStages - 2>();
    __syncthreads();
    if (ahead < work.end_step) {
      stage_of(ahead).ForEachBox(kernel, work, ahead, [](auto& box, View view, Corner corner) {
        FetchBox<Tile::kWarps * kWarp>(box, view, corner);
      });
    }
    CommitCopies();
    if (step < work.first_step) continue;

    const Stage& stage = stage_of(step);
    const Origin origin = Tile::OriginOf(work, step);
#pragma unroll
    for (int slice = 0; slice < Tile::kDepth / 16; ++slice) {
      uint32_t a[kFragments][4];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (slice % 4 == 0) decoders[f].Load(kernel.weight, origin, stage.packed, slice / 4);
        decoders[f].Decode(slice % 4, a[f]);
      }
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += 16) {
        const unsigned lane = Lane::index();
        uint32_t b[4];
        LoadMatrices(b, stage.in[slice / 4].Address(token + lane / 16 * 8 + lane % 8,
                                                    slice % 4 * 32 + lane / 8 % 2 * 16));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          Mma<T>(acc[f] + token / 2, a[f], b);
          Mma<T>(acc[f] + token / 2 + 4, a[f], b + 2);
        }
      }
    }
  }
  LetNextKernelStart();
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    AddUpdate<Tile>(acc[f], kernel, work, first_row(f));
    Store<Tile>(acc[f], kernel, work, first_row(f), partials);
  }
}

template <typename Tile, typename Kernel>
Status LaunchMma(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  constexpr int kBytes = kMmaStages * sizeof(Stage<Kernel, Tile>);
  constexpr int kStageBits = Kernel::Format::Cost(Tile::kBackward).stage_bits;
  static_assert(kBytes <= MmaSharedBytes(Tile::kTokens, Tile::kDepth, kStageBits),
                "the format's stage_bits is too low, and would mislead the planner");
  static_assert(kBytes <= kSmallestGpu.dynamic_shared_bytes(), "the tile must fit in 99 KiB");
  const Grid grid{kernel.scheduler.MostWorkTiles(plan), Tile::kWarps * kWarp, kBytes};
  return LaunchKernel(MmaMainloop<Kernel, Tile>, grid, queue, kernel, plan,
                      static_cast<float4*>(queue.workspace));
}

}  // namespace paddle_ext::quantized_gemm
