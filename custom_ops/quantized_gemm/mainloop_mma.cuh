// The fused mainloop for sm_80 and up: out^T = A @ in^T, with A dequantized in registers
// (tile.cuh).
//
// Thread blocks are persistent. For each work tile, all the threads fill a ring of stages with
// cp.async. Each warp owns one or two fragments of A, and multiplies them by all the tile's tokens
// with mma.sync.
#pragma once

#include "common/launch.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

// Starts the copy of a box, 16 bytes a thread at a time. A thread's copies are the same number of
// lines apart, so it finds only its first address.
template <int kThreads, typename Box>
DEVICE void FetchBox(Box& box, const View& view, const Corner& corner) {
  constexpr int kAcross = Box::kBytes / kVectorBytes, kAtOnce = kThreads / kAcross;
  constexpr int kLines = Box::kPlanes * Box::kRows, kRows = Box::kOfMatrix ? 1 << 30 : Box::kRows;
  static_assert(kAtOnce % 8 == 0 || !Box::kSwizzled);
  static_assert(kAtOnce % kRows == 0 || kRows % kAtOnce == 0);
  const unsigned line = threadIdx.x / kAcross, offset = threadIdx.x % kAcross * kVectorBytes;
  const int byte = corner.byte + offset, row = corner.row + line % kRows,
            plane = corner.plane + line / kRows;
  const int rows_left = byte < int(view.bytes) ? int(view.rows) - row : 0,
            planes_left = int(view.planes) - plane;
  const char* from = static_cast<const char*>(view.data) + plane * view.plane_stride +
                     row * view.row_stride + byte;
  uint8_t* to = const_cast<uint8_t*>(box.At(line, offset));
#pragma unroll
  for (int i = 0; i < kLines; i += kAtOnce) {
    if (i + kAtOnce > kLines && i + line >= kLines) break;
    CopyAsyncIf<16>(i % kRows < rows_left && i / kRows < planes_left, to + i * Box::kBytes,
                    from + i / kRows * view.plane_stride + i % kRows * view.row_stride);
  }
}

template <typename Tile, typename Kernel>
DEVICE void MultiplyWithMma(const Kernel& kernel, const WorkTile& work, uint8_t* shared,
                            float4* partials) {
  using T = typename Tile::T;
  using Stage = Stage<Kernel, Tile>;
  constexpr int kFragments = kTileFragments / Tile::kWarps,
                kSlices = Tile::kDepth / Tile::kParts / 16;
  constexpr int kStages = MmaStages(Tile::kShape, Kernel::Format::Cost(Tile::kBackward));
  const auto stage_of = [&](unsigned step) -> auto& {
    return reinterpret_cast<Stage*>(shared)[step % kStages];
  };
  const auto first_row = [](int f) { return (Tile::WarpInPart() * kFragments + f) * 16; };
  const int first_chunk = Tile::Part() * (kSlices / 4);
  DecoderOf<Kernel, Tile> decoders[kFragments];
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    decoders[f].Start(kernel.weight, Tile::OriginOf(work, work.first_step), first_row(f));
  }
  typename Tile::Accumulators acc[kFragments] = {};

  // The first kStages - 1 iterations only fill the ring, once the work tile before has left it.
#pragma unroll 1
  for (int step = work.first_step - (kStages - 1); step < work.end_step; ++step) {
    const int ahead = step + kStages - 1;
    WaitForCopies<kStages - 2>();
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
    for (int slice = 0; slice < kSlices; ++slice) {
      const int chunk = first_chunk + slice / 4;
      uint32_t a[kFragments][4];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (slice % 4 == 0) decoders[f].Load(kernel.weight, origin, stage.packed, chunk);
        decoders[f].Decode(slice % 4, a[f]);
      }
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += 16) {
        const unsigned lane = Lane::index();
        uint32_t b[4];
        LoadMatrices(b, stage.in[chunk].Address(token + lane / 16 * 8 + lane % 8,
                                                slice % 4 * 32 + lane / 8 % 2 * 16));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          Mma<T>(acc[f] + token / 2, a[f], b);
          Mma<T>(acc[f] + token / 2 + 4, a[f], b + 2);
        }
      }
    }
  }
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    if (!SumOverParts<Tile>(acc[f], shared)) continue;
    AddUpdate<Tile>(acc[f], kernel, work, first_row(f));
    Store<Tile>(acc[f], kernel, work, first_row(f), partials);
  }
}

template <typename Kernel, typename Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocksPerSm)
    MmaMainloop(const __grid_constant__ Kernel kernel, const __grid_constant__ Plan plan,
                float4* partials) {
  extern __shared__ __align__(1024) uint8_t shared[];
  ForEachWorkTile<Tile>(kernel, plan, [&](const WorkTile& work) {
    MultiplyWithMma<Tile>(kernel, work, shared, partials);
  });
}

template <typename Tile, typename Kernel>
Status LaunchMma(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  constexpr FormatCost kCost = Kernel::Format::Cost(Tile::kBackward);
  constexpr int kBytes = MmaStages(Tile::kShape, kCost) * sizeof(Stage<Kernel, Tile>);
  static_assert(sizeof(Stage<Kernel, Tile>) <= MmaStageBytes(Tile::kShape, kCost),
                "the format's stage_bits is too low, and would mislead the planner");
  const Grid grid{plan.blocks, Tile::kWarps * kWarp, kBytes};
  return LaunchKernel(MmaMainloop<Kernel, Tile>, grid, queue, kernel, plan,
                      static_cast<float4*>(queue.workspace));
}

}  // namespace paddle_ext::quantized_gemm
