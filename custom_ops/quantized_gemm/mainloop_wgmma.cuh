// The fused mainloop for Hopper: out^T = A @ in^T, with A dequantized in registers (tile.cuh).
//
// TMA fills a ring of stages (tma_pipeline.cuh). Each of two consumer warpgroups owns 64 rows of A.
// It dequantizes a batch of 16-deep slices while wgmma multiplies the batch before by the tokens in
// shared memory. In a narrow tile both have the same 64 rows, and each takes half of every step.
#pragma once

#include "quantized_gemm/tma_pipeline.cuh"

namespace paddle_ext::quantized_gemm {

template <typename Kernel, typename Tile>
struct WgmmaConsumer {
  // The largest tiles need the registers of a whole producer warpgroup.
  static constexpr bool kMovesRegisters = sizeof(typename Tile::Accumulators) > 256;
  static constexpr int kThreads = Tile::kWarps * kWarp + (kMovesRegisters ? kWarpgroup : kWarp);
  // The slices of one batch. A batch runs while the next is dequantized, so a stage needs two.
  [[maybe_unused]] static constexpr int kBatch = Tile::kChunks > 1 ? 4 : 2;
  // Whether a chunk's codes are loaded one batch early. That gains 8% here, and loses elsewhere.
  [[maybe_unused]] static constexpr bool kLoadsEarly = Tile::kBackward && Tile::kChunks > 1;

  Ring<Kernel, Tile> ring;

  using Position = typename decltype(ring)::Position;
  using Accumulators = typename Tile::Accumulators;

  DEVICE void Run(const Kernel& kernel, const Plan& plan, float4* partials) {
    Position at;
    ForEachWorkTile<Tile>(kernel, plan, [&](const WorkTile& work) {
      const LowRank update = UpdateOf(kernel, work);
      uint32_t first_ranks[4] = {};  // Loaded this early to hide the latency.
      if (update.rank > 0)
        LoadUpdateFragment<Tile>(first_ranks, kernel, update, work, first_row(), 0);
      Accumulators acc = {};
      Pin(acc);
      Multiply(acc, kernel, work, at);
      if (update.rank > 0) AddUpdate(acc, first_ranks, kernel, update, work, at);
      Pin(acc);
      ring.Finish(acc, kernel, plan, work, partials);
    });
  }

 private:
  static DEVICE unsigned first_row() { return 16 * Tile::WarpInPart(); }

  DEVICE void Release(int stage) {
    if (Lane::index() == 0) ring.empty[stage].Arrive();
  }

  DEVICE void Multiply(Accumulators& acc, const Kernel& kernel, const WorkTile& work,
                       Position& at) {
    constexpr int kSlices = Tile::kDepth / Tile::kParts / 16;
    const int first_chunk = Tile::Part() * (kSlices / 4);
    DecoderOf<Kernel, Tile> decoder;
    const auto load = [&](const auto& stage, int step, int chunk) {
      decoder.Load(kernel.weight, Tile::OriginOf(work, step), stage.packed, first_chunk + chunk);
    };
    decoder.Start(kernel.weight, Tile::OriginOf(work, work.first_step), first_row());
    if constexpr (kLoadsEarly) {
      ring.full[at.stage].Wait(at.parity);
      load(ring.stages[at.stage], work.first_step, 0);
    }
    int previous = -1;
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const int current = at.stage;
      const auto& stage = ring.stages[Uniform(current)];
      if constexpr (!kLoadsEarly) ring.full[current].Wait(at.parity);
#pragma unroll
      for (int first = 0; first < kSlices; first += kBatch) {
        const bool is_last = first + kBatch == kSlices;
        if (!kLoadsEarly && first % 4 == 0) load(stage, step, first / 4);
        uint32_t a[kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) decoder.Decode((first + i) % 4, a[i]);
        if (kLoadsEarly && !is_last) load(stage, step, 1);
        // After the last step, this reads the same stage again, and the codes go unused.
        if (kLoadsEarly && is_last) load(ring.stages[at.stage], step + 1, 0);
        const uint64_t in = SwizzledDescriptor(SharedAddress(&stage.in[first_chunk + first / 4]));
        WgmmaFence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          Wgmma<typename Tile::T>(acc, a[i], in + 2 * (first % 4 + i));
        WgmmaCommit();
        WgmmaWait<1>();
        if (first == 0 && previous >= 0) Release(previous);
        if (kLoadsEarly && !is_last && step + 1 < work.end_step) {
          at.Advance();
          ring.full[at.stage].Wait(at.parity);
        }
      }
      if constexpr (!kLoadsEarly) at.Advance();
      previous = current;
    }
    if constexpr (kLoadsEarly) at.Advance();
    WgmmaWait<0>();
    Release(previous);
  }

  // acc += right @ left^T, as further steps along the depth, with a stage for each 64 ranks.
  // `first_ranks` holds the first 16 of right.
  DEVICE void AddUpdate(Accumulators& acc, const uint32_t (&first_ranks)[4], const Kernel& kernel,
                        const LowRank& update, const WorkTile& work, Position& at) {
    constexpr int kSlices = kChunk / 16;
    const int rank = update.rank;
#pragma unroll 1
    for (int first = 0; first < rank; first += kChunk, at.Advance()) {
      uint32_t a[kSlices][4] = {{first_ranks[0], first_ranks[1], first_ranks[2], first_ranks[3]}};
#pragma unroll
      for (int slice = 0, ranks = first; slice < kSlices; ++slice, ranks += 16) {
        if (ranks > 0 && ranks < rank) {
          LoadUpdateFragment<Tile>(a[slice], kernel, update, work, first_row(), ranks);
        }
      }
      ring.full[at.stage].Wait(at.parity);
      const uint64_t left =
          SwizzledDescriptor(SharedAddress(&ring.stages[Uniform(at.stage)].in[0]));
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (first + 16 * slice >= rank || Tile::Part() > 0) break;
        WgmmaFence();
        Wgmma<typename Tile::T>(acc, a[slice], left + 2 * slice);
        WgmmaCommit();
        WgmmaWait<0>();
      }
      Release(at.stage);
    }
  }
};

template <typename Kernel, typename Tile>
__global__ void __launch_bounds__((WgmmaConsumer<Kernel, Tile>::kThreads), Tile::kBlocksPerSm)
    WgmmaMainloop(const __grid_constant__ TensorMaps maps, const __grid_constant__ Kernel kernel,
                  const __grid_constant__ Plan plan, float4* partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Consumer = WgmmaConsumer<Kernel, Tile>;
  constexpr int kConsumers = Tile::kWarps * kWarp;
  extern __shared__ __align__(1024) uint8_t shared[];
  // Hidden from the compiler, which would otherwise derive this address anew in each iteration.
  const uint32_t address = Uniform(SharedAddress(shared));
  Consumer& consumer = *static_cast<Consumer*>(__cvta_shared_to_generic(address));
  consumer.ring.Init(maps);
  if (Uniform(threadIdx.x) >= kConsumers) {
    if constexpr (Consumer::kMovesRegisters) GiveUpRegisters<40>();
    if (threadIdx.x == kConsumers) consumer.ring.Produce(maps, kernel, plan);
  } else {
    if constexpr (Consumer::kMovesRegisters) TakeRegisters<232>();
    WaitForPreviousKernel();
    consumer.Run(kernel, plan, partials);
  }
#else
  __trap();
#endif
}

template <typename Tile, typename Kernel>
Status LaunchWgmma(const Kernel& kernel, const Plan& plan, const Queue& queue) {
  using Block = WgmmaConsumer<Kernel, Tile>;
  TensorMaps maps;
  RETURN_IF_ERROR(MakeMaps<Tile>(kernel, maps));
  const Grid grid{plan.blocks, Block::kThreads, sizeof(Block), plan.cluster, Start::kEarly};
  return LaunchKernel(WgmmaMainloop<Kernel, Tile>, grid, queue, maps, kernel, plan,
                      static_cast<float4*>(queue.workspace));
}

}  // namespace paddle_ext::quantized_gemm
