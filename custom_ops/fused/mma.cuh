// out = in @ W or in @ W^T, with W decoded in registers (tile.cuh), for sm_80 and up.
//
// A block takes one part. All its threads fill a ring of stages with cp.async, and each warp owns
// its columns of the tile for all the tokens, which it multiplies with mma.sync.
#pragma once

#include "common/launch.cuh"
#include "fused/tile.cuh"

namespace paddle_ext {

inline constexpr int kMmaStages = 4;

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

template <typename F>
__global__ void __launch_bounds__(F::kWarps* kWarp, F::kBlocksPerSm)
    MmaKernel(const __grid_constant__ typename F::Gemm gemm, ProductPlan plan, float* partials) {
  using T = typename F::T;
  extern __shared__ __align__(1024) uint8_t shared[];
  if (blockIdx.x >= F::Parts(gemm, plan)) return;
  const Part part = F::PartAt(gemm, plan, blockIdx.x);
  const auto stage_of = [&](unsigned step) -> auto& {
    return reinterpret_cast<Stage<F>*>(shared)[step % kMmaStages];
  };
  const auto column_of = [](int f) { return (threadIdx.x / kWarp * F::kFragments + f) * 16; };
  F weights[F::kFragments];
#pragma unroll
  for (int f = 0; f < F::kFragments; ++f) weights[f].Start(gemm, part, column_of(f));
  typename F::Accumulators acc[F::kFragments] = {};

  // The first trips only fetch.
#pragma unroll 1
  for (int step = part.first_step - (kMmaStages - 1); step < part.end_step; ++step) {
    const int ahead = step + kMmaStages - 1;
    WaitForCopies<kMmaStages - 2>();
    __syncthreads();
    if (ahead < part.end_step) {
      stage_of(ahead).ForEachBox(gemm, part, ahead, [](auto& box, View view, Corner corner) {
        FetchBox<F::kWarps * kWarp>(box, view, corner);
      });
    }
    CommitCopies();
    if (step < part.first_step) continue;

    const Stage<F>& stage = stage_of(step);
#pragma unroll
    for (int slice = 0; slice < F::kDepth / 16; ++slice) {
      uint32_t a[F::kFragments][4];
#pragma unroll
      for (int f = 0; f < F::kFragments; ++f) {
        if (slice % 4 == 0) weights[f].Load(gemm, part, step, stage.packed, slice / 4);
        weights[f].Decode(slice % 4, a[f]);
      }
#pragma unroll
      for (int token = 0; token < F::kTokens; token += 16) {
        const unsigned lane = Lane::index();
        uint32_t b[4];
        LoadMatrices(b, stage.in[slice / 4].Address(token + lane / 16 * 8 + lane % 8,
                                                    slice % 4 * 32 + lane / 8 % 2 * 16));
#pragma unroll
        for (int f = 0; f < F::kFragments; ++f) {
          Mma<T>(acc[f] + token / 2, a[f], b);
          Mma<T>(acc[f] + token / 2 + 4, a[f], b + 2);
        }
      }
    }
  }
  LetNextKernelStart();
#pragma unroll
  for (int f = 0; f < F::kFragments; ++f) F::Store(acc[f], gemm, part, column_of(f), partials);
}

template <typename F>
Status LaunchMma(const typename F::Gemm& gemm, const ProductPlan& plan, float* partials,
                 const Queue& queue) {
  const Grid grid{plan.parts(), F::kWarps * kWarp, kMmaStages * sizeof(Stage<F>)};
  return LaunchKernel(MmaKernel<F>, grid, queue, gemm, plan, partials);
}

}  // namespace paddle_ext
