// The producer's side of the wgmma mainloop. Thread blocks are persistent, and one thread of each
// fills a ring of stages with TMA. It runs ahead of the consumer warps, from one work tile into the
// next.
//
// The kernel starts while the one before it is still running (programmatic dependent launch), and
// sets up its barriers until that one has finished. Its blocks fill the SMs, so they come too late
// to gain from a prefetch.
#pragma once

#include "common/cluster_sum.cuh"
#include "common/launch.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

inline constexpr unsigned kWeightMaps = 5;

// One tensor map for each box of the weight, in the order of ForEachBox, one for the tokens, and
// one for the left factor of an update.
struct TensorMaps {
  CUtensorMap weight[kWeightMaps], in, left;
  unsigned count = 0;  // Of `weight`.
  unsigned has_left = 0;
};

template <typename Kernel, typename Tile>
struct Ring {
  using Stage = quantized_gemm::Stage<Kernel, Tile>;
  static constexpr int kBytes = Min(222 * 1024, 225 * 1024 / Tile::kBlocksPerSm);
  static constexpr int kStages = Min(8, (kBytes - 1024) / sizeof(Stage));
  using Position = RingPosition<kStages>;

  Stage stages[kStages];
  Mbarrier full[kStages], empty[kStages];

  // Every thread of the block calls this.
  DEVICE void Init(const TensorMaps& maps) {
    if (threadIdx.x < kStages) {
      full[threadIdx.x].Init(1);
      empty[threadIdx.x].Init(Tile::kWarps);
      FenceBeforeTma();
    }
    // Fetch the tensor maps in parallel, instead of leaving each to its first copy.
    if (threadIdx.x - kWarp < maps.count) PrefetchMap(maps.weight[threadIdx.x - kWarp]);
    if (threadIdx.x == 2 * kWarp) PrefetchMap(maps.in);
    if (threadIdx.x == 3 * kWarp && maps.has_left) PrefetchMap(maps.left);
    __syncthreads();
  }

  DEVICE void Produce(const TensorMaps& maps, const Kernel& kernel, const Plan& plan) {
    WaitForPreviousKernel();
    const uint64_t policy = CachePolicy(plan.tiles_down == 1);
    Position at;
    ForEachWorkTile<Tile>(kernel, plan, [&](const WorkTile& work) {
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, at.Advance()) {
        empty[at.stage].Wait(at.parity ^ 1);
        Stage& stage = stages[at.stage];
        Mbarrier* barrier = &full[at.stage];
        int boxes = 0, bytes = 0;
        stage.ForEachBox(kernel, work, step,
                         [&](auto& box, View, Corner) { bytes += sizeof(box.bytes); });
        barrier->ArriveAndExpect(bytes);
        stage.ForEachWeightBox(kernel, work, step, [&](auto& box, View, Corner corner) {
          const CUtensorMap& map = maps.weight[boxes++];
          if constexpr (std::decay_t<decltype(box)>::kOfMatrix) {
            CopyBox(&box, map, corner.byte / 2, corner.row, barrier);
          } else {
            CopyBox(&box, map, corner.byte / 2, corner.row, corner.plane, barrier, policy);
          }
        });
        // With three axes and a cache policy here, the large tiles would be 15% slower.
        stage.ForEachTokenBox(kernel, work, step, [&](auto& box, View, Corner corner) {
          CopyBox(&box, maps.in, corner.byte / 2, corner.row, barrier);
        });
      }
      // Each 64 ranks of the update take the tokens' place in a stage.
#pragma unroll 1
      for (int first = 0; first < UpdateOf(kernel, work).rank; first += kChunk, at.Advance()) {
        empty[at.stage].Wait(at.parity ^ 1);
        auto& box = stages[at.stage].in[0];
        full[at.stage].ArriveAndExpect(sizeof(box.bytes));
        CopyBox(&box, maps.left, first, work.token, &full[at.stage]);
      }
    });
    LetNextKernelStart();
  }

  // Ends a work tile, in which each consumer warp has the sums of one fragment.
  DEVICE void Finish(typename Tile::Accumulators& acc, const Kernel& kernel, const Plan& plan,
                     const WorkTile& work, float4* partials) {
    if constexpr (Kernel::Scheduler::kSplits && CanCluster(Tile::kMainloop, Tile::kShape)) {
      if (plan.cluster > 1 &&
          !SumOverCluster<kTileFragments, kLargestCluster>(acc, plan.cluster, stages))
        return;
    }
    if (SumOverParts<Tile>(acc, stages))
      Store<Tile>(acc, kernel, work, 16 * Tile::WarpInPart(), partials);
  }
};

// Makes the tensor map of each box that is passed to it, from `first` on.
struct MapMaker {
  CUtensorMap* first;
  unsigned capacity, &count;
  Status& status;

  template <typename Box>
  HOST_DEVICE void operator()(const Box&, const View& view, Corner) const {
#ifndef __CUDA_ARCH__
    if (status.error || count++ >= capacity) return;
    const Axis x{view.bytes / 2, 2, Box::kBytes / 2}, y{view.rows, view.row_stride, Box::kRows},
        z{view.planes, view.plane_stride, Box::kPlanes};
    CUtensorMap* map = first + count - 1;
    status = Box::kOfMatrix ? MakeTensorMap(map, view.data, {x, y}, Box::kSwizzled)
                            : MakeTensorMap(map, view.data, {x, y, z}, Box::kSwizzled);
#endif
  }
};

template <typename Tile, typename Kernel>
Status MakeMaps(const Kernel& kernel, TensorMaps& maps) {
  static Stage<Kernel, Tile> shapes;  // Only the types of its boxes matter.
  const WorkTile work{0, 0, static_cast<int>(kernel.m)};
  Status made;
  unsigned token_boxes = 0;  // They all have one shape, and share the first's map.
  shapes.ForEachWeightBox(kernel, work, 0, MapMaker{maps.weight, kWeightMaps, maps.count, made});
  shapes.ForEachTokenBox(kernel, work, 0, MapMaker{&maps.in, 1, token_boxes, made});
  if constexpr (kHasUpdate<typename Kernel::Epilogue>) {
    if (const LowRank& update = kernel.epilogue.update; update.rank > 0) {
      MapMaker{&maps.left, 1, maps.has_left, made}(shapes.in[0],
                                                   {update.left, 2 * update.rank, kernel.m}, {});
    }
  }
  RETURN_IF_ERROR(made);
  if (maps.count > kWeightMaps) return {"a stage has too many boxes"};
  return {};
}

}  // namespace paddle_ext::quantized_gemm
