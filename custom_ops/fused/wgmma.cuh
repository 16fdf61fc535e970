// out = in @ W or in @ W^T, with W decoded in registers (tile.cuh), for Hopper.
//
// Blocks are persistent and take parts in turn. One thread feeds a ring of stages with TMA, running
// ahead across parts. Two warpgroups each own half of the tile's columns: they decode a batch of
// 16-deep slices of the weight while wgmma multiplies the batch before it by `in` from shared
// memory.
#pragma once

#include <iterator>

#include "common/launch.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "fused/tile.cuh"

namespace paddle_ext {

// One for each box of a stage, in the order of ForEachBox.
struct TensorMaps {
  CUtensorMap at[7];
  unsigned count = 0;
};

template <typename F>
struct Pipeline {
  using Gemm = typename F::Gemm;
  static constexpr int kStages = Min(8, (222 * 1024 / F::kBlocksPerSm - 1024) / sizeof(Stage<F>));
  // The largest tiles need the registers of a whole producer warpgroup.
  static constexpr bool kMovesRegisters = sizeof(typename F::Accumulators) > 256;
  static constexpr int kConsumers = F::kWarps * kWarp;
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? kWarpgroup : kWarp);
  // Slices that start together. One batch runs while the next is decoded, so a stage needs two.
  [[maybe_unused]] static constexpr int kBatch = F::kChunks > 1 ? 4 : 2;
  static_assert(F::kFragments == 1);

  Stage<F> stages[kStages];
  Mbarrier full[kStages], empty[kStages];

  DEVICE void Produce(const TensorMaps& maps, const Gemm& gemm, const ProductPlan& plan) {
    const uint64_t policy = CachePolicy(plan.tiles_down == 1);
    RingPosition<kStages> at;
    for (int index = blockIdx.x, parts = F::Parts(gemm, plan); index < parts; index += gridDim.x) {
      const Part part = F::PartAt(gemm, plan, index);
#pragma unroll 1
      for (int step = part.first_step; step < part.end_step; ++step, at.Advance()) {
        empty[at.stage].Wait(at.parity ^ 1);
        Stage<F>& stage = stages[at.stage];
        int boxes = 0, bytes = 0;
        stage.ForEachBox(gemm, part, step,
                         [&](auto& box, View, Corner) { bytes += sizeof(box.bytes); });
        full[at.stage].ArriveAndExpect(bytes);
        stage.ForEachBox(gemm, part, step, [&](auto& box, View, Corner corner) {
          // `in` must come as a plain matrix: in three axes and with a policy, large tiles lose
          // 15%.
          if constexpr (std::decay_t<decltype(box)>::kOfMatrix) {
            CopyBox(&box, maps.at[boxes], corner.byte / 2, corner.row, &full[at.stage]);
          } else {
            CopyBox(&box, maps.at[boxes], corner.byte / 2, corner.row, corner.plane,
                    &full[at.stage], policy);
          }
          ++boxes;
        });
      }
    }
  }

  DEVICE void Consume(const Gemm& gemm, const ProductPlan& plan, float* partials) {
    const bool leads = Lane::index() == 0;
    const unsigned column = threadIdx.x / kWarp * 16;
    RingPosition<kStages> at;
    for (int index = blockIdx.x, parts = F::Parts(gemm, plan); index < parts; index += gridDim.x) {
      const Part part = F::PartAt(gemm, plan, index);
      F weights;
      weights.Start(gemm, part, column);
      typename F::Accumulators acc = {};
      Pin(acc);
      int previous = -1;
      for (int step = part.first_step; step < part.end_step; ++step, at.Advance()) {
        const Stage<F>& stage = stages[Uniform(at.stage)];
        full[at.stage].Wait(at.parity);
#pragma unroll
        for (int chunk = 0; chunk < F::kChunks; ++chunk) {
          weights.Load(gemm, part, step, stage.packed, chunk);
          const uint64_t in = SwizzledDescriptor(SharedAddress(&stage.in[chunk]));
#pragma unroll
          for (int first = 0; first < 4; first += kBatch) {
            uint32_t a[kBatch][4];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) weights.Decode(first + i, a[i]);
            WgmmaFence();
#pragma unroll
            for (int i = 0; i < kBatch; ++i) Wgmma<typename F::T>(acc, a[i], in + 2 * (first + i));
            WgmmaCommit();
            WgmmaWait<1>();
            if (chunk == 0 && first == 0 && leads && previous >= 0) empty[previous].Arrive();
          }
        }
        previous = at.stage;
      }
      WgmmaWait<0>();
      Pin(acc);
      if (leads) empty[previous].Arrive();
      if (index + gridDim.x >= parts) LetNextKernelStart();
      F::Store(acc, gemm, part, column, partials);
    }
  }
};

template <typename F>
__global__ void __launch_bounds__(Pipeline<F>::kThreads, F::kBlocksPerSm)
    WgmmaKernel(const __grid_constant__ TensorMaps maps,
                const __grid_constant__ typename F::Gemm gemm,
                const __grid_constant__ ProductPlan plan, float* partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using P = Pipeline<F>;
  extern __shared__ __align__(1024) uint8_t shared[];
  P& pipeline = *reinterpret_cast<P*>(shared);
  if (threadIdx.x < P::kStages) {
    pipeline.full[threadIdx.x].Init(1);
    pipeline.empty[threadIdx.x].Init(F::kWarps);
    PublishBarriers();
  }
  // The maps are fetched side by side, instead of each by its first copy.
  if (threadIdx.x - kWarp < maps.count) PrefetchMap(maps.at[threadIdx.x - kWarp]);
  __syncthreads();

  if (Uniform(threadIdx.x) >= P::kConsumers) {
    if constexpr (P::kMovesRegisters) GiveUpRegisters<40>();
    if (threadIdx.x == P::kConsumers) pipeline.Produce(maps, gemm, plan);
  } else {
    if constexpr (P::kMovesRegisters) TakeRegisters<232>();
    pipeline.Consume(gemm, plan, partials);
  }
#else
  __trap();
#endif
}

// Makes the map of each box that it is shown.
struct MapMaker {
  TensorMaps& maps;
  Status& status;

  template <typename Box>
  HOST_DEVICE void operator()(const Box&, const View& view, Corner) const {
#ifndef __CUDA_ARCH__
    if (maps.count == std::size(maps.at)) status = {"a stage has too many boxes"};
    if (status.error) return;
    const Axis x{view.bytes / 2, 2, Box::kBytes / 2}, y{view.rows, view.row_stride, Box::kRows},
        z{view.planes, view.plane_stride, Box::kPlanes};
    CUtensorMap* map = &maps.at[maps.count++];
    status = Box::kOfMatrix ? MakeTensorMap(map, view.data, {x, y}, Box::kSwizzled)
                            : MakeTensorMap(map, view.data, {x, y, z}, Box::kSwizzled);
#endif
  }
};

template <typename F>
Status LaunchWgmma(const typename F::Gemm& gemm, const ProductPlan& plan, float* partials,
                   const Queue& queue) {
  static Stage<F> shapes;  // Only the types of its boxes matter.
  TensorMaps maps;
  Status made;
  shapes.ForEachBox(gemm, Part{0, static_cast<int>(gemm.m)}, 0, MapMaker{maps, made});
  RETURN_IF_ERROR(made);
  const Grid grid{Min(plan.parts(), queue.gpu.sm_count * F::kBlocksPerSm), Pipeline<F>::kThreads,
                  sizeof(Pipeline<F>)};
  return LaunchKernel(WgmmaKernel<F>, grid, queue, maps, gemm, plan, partials);
}

}  // namespace paddle_ext
