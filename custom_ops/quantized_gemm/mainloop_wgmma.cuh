// The fused mainloop for Hopper: out^T = A @ in^T, with A dequantized in registers (tile.cuh).
//
// Blocks are persistent, and take work tiles in turn. One producer thread fills a ring of stages
// with TMA, and runs ahead from one work tile into the next. Each of two consumer warpgroups owns
// 64 rows of A. It dequantizes a batch of 16-deep slices while wgmma multiplies the batch before by
// the tokens in shared memory.
#pragma once

#include <iterator>

#include "common/launch.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

// One tensor map for each box of a stage, in the order of ForEachBox.
struct TensorMaps {
  CUtensorMap at[7];
  unsigned count = 0;
};

template <typename Kernel, typename Tile>
struct Pipeline {
  using Stage = quantized_gemm::Stage<Kernel, Tile>;
  static constexpr int kStages = Min(8, (222 * 1024 / Tile::kBlocksPerSm - 1024) / sizeof(Stage));
  // The largest tiles need the registers of a whole producer warpgroup.
  static constexpr bool kMovesRegisters = sizeof(typename Tile::Accumulators) > 256;
  static constexpr int kConsumers = Tile::kWarps * kWarp;
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? kWarpgroup : kWarp);
  // The slices of one batch. A batch runs while the next is dequantized, so a stage needs two.
  [[maybe_unused]] static constexpr int kBatch = Tile::kChunks > 1 ? 4 : 2;
  static_assert(Tile::kFragments == 1);

  Stage stages[kStages];
  Mbarrier full[kStages], empty[kStages];

  DEVICE void Produce(const TensorMaps& maps, const Kernel& kernel, const Plan& plan) {
    const uint64_t policy = CachePolicy(plan.tiles_down == 1);
    RingPosition<kStages> at;
    for (int index = blockIdx.x, count = kernel.scheduler.Count(plan); index < count;
         index += gridDim.x) {
      const WorkTile work = kernel.scheduler.At(kernel, plan, Tile::kTokens, index);
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, at.Advance()) {
        empty[at.stage].Wait(at.parity ^ 1);
        Stage& stage = stages[at.stage];
        int boxes = 0, bytes = 0;
        stage.ForEachBox(kernel, work, step,
                         [&](auto& box, View, Corner) { bytes += sizeof(box.bytes); });
        full[at.stage].ArriveAndExpect(bytes);
        stage.ForEachBox(kernel, work, step, [&](auto& box, View, Corner corner) {
          // `in` must be copied as a 2-D tensor. With three axes and a cache policy, the large
          // tiles are 15% slower.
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

  DEVICE void Consume(const Kernel& kernel, const Plan& plan, float* partials) {
    const bool leads = Lane::index() == 0;
    const unsigned first_row = threadIdx.x / kWarp * 16;
    RingPosition<kStages> at;
    for (int index = blockIdx.x, count = kernel.scheduler.Count(plan); index < count;
         index += gridDim.x) {
      const WorkTile work = kernel.scheduler.At(kernel, plan, Tile::kTokens, index);
      typename Stage::Decoder decoder;
      decoder.Start(kernel.weight, Tile::OriginOf(work, work.first_step), first_row);
      typename Tile::Accumulators acc = {};
      Pin(acc);
      int previous = -1;
      for (int step = work.first_step; step < work.end_step; ++step, at.Advance()) {
        const Stage& stage = stages[Uniform(at.stage)];
        full[at.stage].Wait(at.parity);
#pragma unroll
        for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
          decoder.Load(kernel.weight, Tile::OriginOf(work, step), stage.packed, chunk);
          const uint64_t in = SwizzledDescriptor(SharedAddress(&stage.in[chunk]));
#pragma unroll
          for (int first = 0; first < 4; first += kBatch) {
            uint32_t a[kBatch][4];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) decoder.Decode(first + i, a[i]);
            WgmmaFence();
#pragma unroll
            for (int i = 0; i < kBatch; ++i)
              Wgmma<typename Tile::T>(acc, a[i], in + 2 * (first + i));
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
      if (index + gridDim.x >= count) LetNextKernelStart();
      Store<Tile>(acc, kernel, work, first_row, partials);
    }
  }
};

template <typename Kernel, typename Tile>
__global__ void __launch_bounds__(Pipeline<Kernel, Tile>::kThreads, Tile::kBlocksPerSm)
    WgmmaMainloop(const __grid_constant__ TensorMaps maps, const __grid_constant__ Kernel kernel,
                  const __grid_constant__ Plan plan, float* partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using P = Pipeline<Kernel, Tile>;
  extern __shared__ __align__(1024) uint8_t shared[];
  P& pipeline = *reinterpret_cast<P*>(shared);
  if (threadIdx.x < P::kStages) {
    pipeline.full[threadIdx.x].Init(1);
    pipeline.empty[threadIdx.x].Init(Tile::kWarps);
    PublishBarriers();
  }
  // Fetch the tensor maps in parallel, instead of leaving each to its first copy.
  if (threadIdx.x - kWarp < maps.count) PrefetchMap(maps.at[threadIdx.x - kWarp]);
  __syncthreads();

  if (Uniform(threadIdx.x) >= P::kConsumers) {
    if constexpr (P::kMovesRegisters) GiveUpRegisters<40>();
    if (threadIdx.x == P::kConsumers) pipeline.Produce(maps, kernel, plan);
  } else {
    if constexpr (P::kMovesRegisters) TakeRegisters<232>();
    pipeline.Consume(kernel, plan, partials);
  }
#else
  __trap();
#endif
}

// Makes the tensor map of each box that ForEachBox passes to it.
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

template <typename Tile, typename Kernel>
Status LaunchWgmma(const Kernel& kernel, const Plan& plan, float* partials, const Queue& queue) {
  static Stage<Kernel, Tile> shapes;  // Only the types of its boxes matter.
  TensorMaps maps;
  Status made;
  shapes.ForEachBox(kernel, WorkTile{0, 0, static_cast<int>(kernel.m)}, 0, MapMaker{maps, made});
  RETURN_IF_ERROR(made);
  const Grid grid{Min(plan.work_tiles(), queue.gpu.sm_count * Tile::kBlocksPerSm),
                  Pipeline<Kernel, Tile>::kThreads, sizeof(Pipeline<Kernel, Tile>)};
  return LaunchKernel(WgmmaMainloop<Kernel, Tile>, grid, queue, maps, kernel, plan, partials);
}

}  // namespace paddle_ext::quantized_gemm
