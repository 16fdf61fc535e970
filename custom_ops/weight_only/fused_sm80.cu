// out = in @ W or in @ W^T, with W decoded in registers (fused.cuh), for sm_80 and up.
//
// A block takes one part. All its threads fill a ring of stages with cp.async, and each warp owns
// its columns of the tile for all the tokens, which it multiplies with mma.sync.
#include "weight_only/fused.cuh"

namespace paddle_ext {
namespace {

constexpr int kStages = 4;

// Copies kRows rows of kChunks 16-byte chunks. source(row, chunk) is null outside the tensor.
template <int kThreads, int kRows, int kChunks, bool kSwizzled, typename Source>
DEVICE void FetchRows(void* to, const void* tensor, Source source) {
#pragma unroll
  for (int first = 0; first < kRows * kChunks; first += kThreads) {
    const unsigned index = first + threadIdx.x, row = index / kChunks, chunk = index % kChunks;
    if (row >= kRows) break;
    const void* from = source(row, chunk);
    CopyAsync<16>(static_cast<char*>(to) + (kSwizzled ? Swizzled(row, chunk) : index * 16),
                  from ? from : tensor, from ? 16 : 0);
  }
}

template <typename F>
DEVICE void Fetch(typename F::Stage& stage, const WeightOnlyGemm& gemm, const Part& part,
                  int step) {
  using T = typename F::T;
  constexpr int kThreads = F::kWarps * kWarp;
  const PackedWeight& weight = gemm.weight;
  const int first_k = F::FirstK(part, step), first_channel = F::FirstChannel(part, step);
  const int depth = gemm.depth(), tokens = gemm.m, k_end = weight.k, n_end = weight.n;

  FetchRows<kThreads, F::kTilesDown * F::kTilesAcross, 8, true>(
      stage.codes, weight.codes, [&](int row, int chunk) {
        const int k = first_k + row / F::kTilesAcross * kTileDepth;
        const int channel = first_channel + row % F::kTilesAcross * F::L::kTileChannels;
        const uint8_t* tile = weight.codes + F::L::PieceOffset(k, channel, k_end);
        return k < k_end && channel < n_end ? tile + chunk * 16 : nullptr;
      });
  FetchRows<kThreads, F::kChunks * F::kTokens, 8, true>(stage.in, gemm.in, [&](int row, int chunk) {
    const int token = part.token + row % F::kTokens;
    const int at = step * F::kDepth + row / F::kTokens * kTileDepth + chunk * 8;
    return token < tokens && at < depth
               ? static_cast<const T*>(gemm.in) + int64_t{token} * depth + at
               : nullptr;
  });
  FetchRows<kThreads, F::kTilesDown, F::kChannels / 8, false>(
      stage.scales, weight.scale, [&](int row, int chunk) {
        const int k = first_k + row * max(weight.group_size, 0),
                  channel = first_channel + chunk * 8;
        const T* scales = static_cast<const T*>(weight.scale) + weight.ScaleRow(k) * n_end;
        return k < k_end && channel < n_end ? scales + channel : nullptr;
      });
}

template <typename F>
DEVICE void Multiply(typename F::Accumulators& acc, const typename F::Stage& stage,
                     const PackedWeight& weight, int first_k) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int chunk = 0; chunk < F::kChunks; ++chunk) {
    const typename F::Weights weights(stage, weight, first_k, chunk);
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      uint32_t a[F::kFragments][4];
#pragma unroll
      for (int f = 0; f < F::kFragments; ++f) weights.Decode(f, slice, a[f]);
#pragma unroll
      for (int token = 0; token < F::kTokens; token += 16) {
        uint32_t b[4];
        LoadMatrices(b, SharedAddress(stage.in[chunk][token]) +
                            Swizzled(lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2));
#pragma unroll
        for (int f = 0; f < F::kFragments; ++f) {
          Mma<typename F::T>(acc[f] + token / 2, a[f], b);
          Mma<typename F::T>(acc[f] + token / 2 + 4, a[f], b + 2);
        }
      }
    }
  }
}

template <typename F, int kBlocksPerSm>
__global__ void __launch_bounds__(F::kWarps* kWarp, kBlocksPerSm)
    MmaKernel(const __grid_constant__ WeightOnlyGemm gemm, WeightOnlyPlan plan, float* partials) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Part part = F::PartAt(plan, blockIdx.x);
  const auto stage_of = [&](unsigned step) -> auto& {
    return reinterpret_cast<typename F::Stage*>(shared)[step % kStages];
  };

  // The first trips only fetch.
  typename F::Accumulators acc = {};
#pragma unroll 1
  for (int step = part.first_step - (kStages - 1); step < part.end_step; ++step) {
    const int ahead = step + kStages - 1;
    WaitForCopies<kStages - 2>();
    __syncthreads();
    if (ahead < part.end_step) Fetch<F>(stage_of(ahead), gemm, part, ahead);
    CommitCopies();
    if (step >= part.first_step)
      Multiply<F>(acc, stage_of(step), gemm.weight, F::FirstK(part, step));
  }
  LetNextKernelStart();
  F::Store(acc, gemm, part, partials);
}

}  // namespace

Status LaunchMma(const WeightOnlyGemm& gemm, const WeightOnlyPlan& plan, const Queue& queue) {
  return DispatchFused<kMmaTiles>(gemm, plan, [&](auto fused, auto blocks_per_sm) {
    using F = decltype(fused);
    const Grid grid{plan.parts(), F::kWarps * kWarp, kStages * sizeof(typename F::Stage)};
    return LaunchKernel(MmaKernel<F, blocks_per_sm()>, grid, queue, gemm, plan,
                        static_cast<float*>(plan.splits > 1 ? queue.workspace : nullptr));
  });
}

}  // namespace paddle_ext
