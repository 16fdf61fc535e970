// out = in @ W or in @ W^T, with W decoded in registers (fused.cuh), for Hopper.
//
// Blocks are persistent and take parts in turn. One thread feeds a ring of stages with TMA, running
// ahead across parts. Two warpgroups each own half of the tile's columns: they decode a batch of
// 16-deep slices of the weight while wgmma multiplies the batch before it by `in` from shared
// memory.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "weight_only/fused.cuh"

namespace paddle_ext {
namespace {

constexpr int kConsumerWarps = 8, kConsumers = kConsumerWarps * kWarp;

struct TensorMaps {
  CUtensorMap in, codes, scales;
};

template <typename F, int kBlocksPerSm>
struct Pipeline {
  using Stage = typename F::Stage;
  static constexpr int kStages = Min(8, (222 * 1024 / kBlocksPerSm - 1024) / sizeof(Stage));
  // The largest tiles need the registers of a whole producer warpgroup.
  static constexpr bool kMovesRegisters = sizeof(typename F::Accumulators) > 256;
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? kWarpgroup : kWarp);
  // Slices that start together. One batch runs while the next is decoded, so a stage needs two.
  [[maybe_unused]] static constexpr int kBatch = F::kChunks > 1 ? 4 : 2;
  static_assert(F::kFragments == 1 && F::kWarps == kConsumerWarps);

  Stage stages[kStages];
  Mbarrier full[kStages], empty[kStages];

  DEVICE void Produce(const TensorMaps& maps, const PackedWeight& weight,
                      const WeightOnlyPlan& plan) {
    const uint64_t policy = CachePolicy(plan.tiles_down == 1);
    RingPosition<kStages> at;
    for (int index = blockIdx.x; index < plan.parts(); index += gridDim.x) {
      const Part part = F::PartAt(plan, index);
#pragma unroll 1
      for (int step = part.first_step; step < part.end_step; ++step, at.Advance()) {
        Stage& stage = stages[at.stage];
        Mbarrier* arrived = &full[at.stage];
        const int k = F::FirstK(part, step), channel = F::FirstChannel(part, step);
        empty[at.stage].Wait(at.parity ^ 1);
        arrived->ArriveAndExpect(sizeof(stage.in) + sizeof(stage.codes) + sizeof(stage.scales));
        CopyBox(stage.codes, maps.codes, 0, channel / F::L::kTileChannels, k / kTileDepth, arrived,
                policy);
        CopyBox(stage.scales, maps.scales, channel, weight.ScaleRow(k), arrived);
#pragma unroll
        for (int chunk = 0; chunk < F::kChunks; ++chunk) {
          CopyBox(stage.in[chunk], maps.in, step * F::kDepth + chunk * kTileDepth, part.token,
                  arrived);
        }
      }
    }
  }

  DEVICE void Consume(const WeightOnlyGemm& gemm, const WeightOnlyPlan& plan, float* partials) {
    const bool leads = threadIdx.x % kWarp == 0;
    RingPosition<kStages> at;
    for (int index = blockIdx.x; index < plan.parts(); index += gridDim.x) {
      const Part part = F::PartAt(plan, index);
      typename F::Accumulators acc = {};
      Pin(acc[0]);
      int previous = -1;
      for (int step = part.first_step; step < part.end_step; ++step, at.Advance()) {
        const Stage& stage = stages[Uniform(at.stage)];
        full[at.stage].Wait(at.parity);
#pragma unroll
        for (int chunk = 0; chunk < F::kChunks; ++chunk) {
          const typename F::Weights weights(stage, gemm.weight, F::FirstK(part, step), chunk);
          const uint64_t in = SwizzledDescriptor(SharedAddress(stage.in[chunk]));
#pragma unroll
          for (int first = 0; first < 4; first += kBatch) {
            uint32_t a[kBatch][4];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) weights.Decode(0, first + i, a[i]);
            WgmmaFence();
#pragma unroll
            for (int i = 0; i < kBatch; ++i)
              Wgmma<typename F::T>(acc[0], a[i], in + 2 * (first + i));
            WgmmaCommit();
            WgmmaWait<1>();
            if (chunk == 0 && first == 0 && leads && previous >= 0) empty[previous].Arrive();
          }
        }
        previous = at.stage;
      }
      WgmmaWait<0>();
      Pin(acc[0]);
      if (leads) empty[previous].Arrive();
      if (index + gridDim.x >= plan.parts()) LetNextKernelStart();
      F::Store(acc, gemm, part, partials);
    }
  }
};

template <typename F, int kBlocksPerSm>
__global__ void __launch_bounds__(Pipeline<F, kBlocksPerSm>::kThreads, kBlocksPerSm)
    WgmmaKernel(const __grid_constant__ TensorMaps maps,
                const __grid_constant__ WeightOnlyGemm gemm,
                const __grid_constant__ WeightOnlyPlan plan, float* partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using P = Pipeline<F, kBlocksPerSm>;
  extern __shared__ __align__(1024) uint8_t shared[];
  P& pipeline = *reinterpret_cast<P*>(shared);
  if (threadIdx.x < P::kStages) {
    pipeline.full[threadIdx.x].Init(1);
    pipeline.empty[threadIdx.x].Init(kConsumerWarps);
    PublishBarriers();
  }
  __syncthreads();

  if (Uniform(threadIdx.x) >= kConsumers) {
    if constexpr (P::kMovesRegisters) GiveUpRegisters<40>();
    if (threadIdx.x == kConsumers) pipeline.Produce(maps, gemm.weight, plan);
  } else {
    if constexpr (P::kMovesRegisters) TakeRegisters<232>();
    pipeline.Consume(gemm, plan, partials);
  }
#endif
}

template <typename F>
Status MakeMaps(const WeightOnlyGemm& gemm, TensorMaps& maps) {
  const PackedWeight& weight = gemm.weight;
  const int64_t tiles = weight.k / kTileDepth;
  RETURN_IF_ERROR(
      MakeTensorMap(&maps.in, gemm.in,
                    {{gemm.depth(), 2, kTileDepth}, {gemm.m, gemm.depth() * 2, F::kTokens}}, true));
  RETURN_IF_ERROR(
      MakeTensorMap(&maps.codes, weight.codes,
                    {{kTileBytes / 2, 2, kTileBytes / 2},
                     {weight.n / F::L::kTileChannels, tiles * kTileBytes, F::kTilesAcross},
                     {tiles, kTileBytes, F::kTilesDown}},
                    true));
  return MakeTensorMap(
      &maps.scales, weight.scale,
      {{weight.n, 2, F::kChannels}, {weight.scale_rows(), weight.n * 2, F::kTilesDown}}, false);
}

}  // namespace

Status LaunchWgmma(const WeightOnlyGemm& gemm, const WeightOnlyPlan& plan, const Queue& queue) {
  return DispatchFused<kWgmmaTiles>(gemm, plan, [&](auto fused, auto blocks_per_sm) {
    using F = decltype(fused);
    using P = Pipeline<F, blocks_per_sm()>;
    TensorMaps maps;
    RETURN_IF_ERROR(MakeMaps<F>(gemm, maps));
    const Grid grid{Min(plan.parts(), queue.gpu.sm_count * blocks_per_sm), P::kThreads, sizeof(P)};
    return LaunchKernel(WgmmaKernel<F, blocks_per_sm()>, grid, queue, maps, gemm, plan,
                        static_cast<float*>(plan.splits > 1 ? queue.workspace : nullptr));
  });
}

}  // namespace paddle_ext
