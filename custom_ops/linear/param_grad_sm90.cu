// W_grad = input^T @ out_grad, with bias_grad from the same read of out_grad, for Hopper.
//
// This serves a small weight with many rows of input, where a separate pass for the bias would be a
// noticeable cost. A thread block takes a 192 x 192 tile of W_grad and every `slabs`-th step of 64
// rows. A producer thread fills a ring of stages with TMA, and three warpgroups each multiply 64
// values of k. Three more warps sum the columns of out_grad; the blocks along k take the steps in
// turn for that.
#include "linear/boxes.cuh"

namespace paddle_ext::linear {
namespace {

constexpr int kBoxes = kParamTile / kBoxSide, kStages = 4;
constexpr int kMultiplyingWarps = kBoxes * kWarpgroup / kWarp,
              kWarps = kMultiplyingWarps + kBoxes + 1;

struct Shared {
  struct {
    Box input[kBoxes], out_grad[kBoxes];
  } stages[kStages];
  Mbarrier full[kStages], empty[kStages];
};

struct TensorMaps {
  CUtensorMap input, out_grad;
};

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    ParamGradKernel(const __grid_constant__ TensorMaps maps,
                    const __grid_constant__ LinearGrad linear, LinearPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int tile_k = blockIdx.x % plan.tiles_k, rest = blockIdx.x / plan.tiles_k;
  const int first_k = tile_k * kParamTile, first_n = rest % plan.tiles_n * kParamTile;
  const int slab = rest / plan.tiles_n, steps = CeilDiv(linear.m, kBoxSide);
  const int warp = Uniform(threadIdx.x / kWarp);
  const bool leads = threadIdx.x % kWarp == 0;
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].Init(1);
    shared.empty[threadIdx.x].Init(kWarps - 1);
    FenceBeforeTma();
  }
  __syncthreads();

  RingPosition<kStages> at;
  if (warp < kMultiplyingWarps) {
    float sums[kParamTile / 2] = {};
    Pin(sums);
    for (int step = slab, previous = -1; step < steps; step += plan.slabs, at.Advance()) {
      const auto& stage = shared.stages[Uniform(at.stage)];
      shared.full[at.stage].Wait(at.parity);
      WgmmaFence();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        WgmmaShared<T, true, true>(sums, stage.input[warp / 4].Down(slice),
                                   stage.out_grad[0].Down(slice));
      }
      WgmmaCommit();
      WgmmaWait<1>();
      if (leads && previous >= 0) shared.empty[previous].Arrive();
      previous = at.stage;
    }
    WgmmaWait<0>();
    Pin(sums);
    LetNextKernelStart();
    StoreWeightSums(sums, linear, first_k + warp / 4 * kBoxSide, first_n,
                    plan.weight_sums + slab * linear.k * linear.n);
  } else if (const int box = warp - kMultiplyingWarps; box < kBoxes) {
    BoxColumnSums<T> sums;
    for (int step = slab, turn = 0; step < steps; step += plan.slabs, ++turn, at.Advance()) {
      shared.full[at.stage].Wait(at.parity);
      if (turn % plan.tiles_k == tile_k) sums.Add(shared.stages[at.stage].out_grad[box]);
      __syncwarp();
      if (leads) shared.empty[at.stage].Arrive();
    }
    sums.Store(plan.bias_sums + (slab * plan.tiles_k + tile_k) * linear.n, first_n + box * kBoxSide,
               linear.n);
  } else if (leads) {
    for (int step = slab; step < steps; step += plan.slabs, at.Advance()) {
      auto& stage = shared.stages[at.stage];
      Mbarrier* arrived = &shared.full[at.stage];
      shared.empty[at.stage].Wait(at.parity ^ 1);
      arrived->ArriveAndExpect(sizeof(stage));
      for (int i = 0; i < kBoxes; ++i) {
        CopyBox(&stage.input[i], maps.input, first_k + i * kBoxSide, step * kBoxSide, arrived);
        CopyBox(&stage.out_grad[i], maps.out_grad, first_n + i * kBoxSide, step * kBoxSide,
                arrived);
      }
    }
  }
#else
  __trap();
#endif
}

}  // namespace

Status LaunchParamGrad(const LinearGrad& linear, const LinearPlan& plan, const Queue& queue) {
  TensorMaps maps;
  RETURN_IF_ERROR(MapBoxes(&maps.input, linear.input, linear.m, linear.k));
  RETURN_IF_ERROR(MapBoxes(&maps.out_grad, linear.out_grad, linear.m, linear.n));
  return DispatchHalf(linear.dtype, [&](auto type) {
    return LaunchKernel(ParamGradKernel<decltype(type)>,
                        {plan.blocks(), kWarps * kWarp, sizeof(Shared)}, queue, maps, linear, plan);
  });
}

}  // namespace paddle_ext::linear
