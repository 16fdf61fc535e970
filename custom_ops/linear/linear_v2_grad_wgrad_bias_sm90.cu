// W_grad = input^T @ out_grad, with bias_grad from the same read of out_grad, for Hopper.
//
// This serves layers for which a separate pass for the bias would be a noticeable cost. The kernel
// computes left^T @ right in the weight's own layout, so for an [n, k] weight `left` is out_grad.
// Thread blocks are persistent, and take the tiles of the result in turn. The tiles that are left
// over for the last wave are cut into splits, each with every `splits`-th step of 64 rows, so
// that they fill it. A second kernel adds the splits' partial sums, unless a cluster can.
//
// A producer thread fills a ring of stages with TMA, and each warpgroup multiplies for 64 rows of
// the tile. Three more warps sum the columns of out_grad. All the tiles along k see the same
// columns, so each takes only a few of them, and never holds a stage up.
#include "common/cluster_sum.cuh"
#include "linear/boxes.cuh"
#include "linear/carry.cuh"
#include "linear/split_k.cuh"

namespace paddle_ext::linear {
namespace {

constexpr int kSummingWarps = 3;
[[maybe_unused]] constexpr int kLongestRun = kLongestSum / kBoxSide;

struct TensorMaps {
  CUtensorMap left, right;
};

template <typename T, int kTile>
struct Block {
  static constexpr int kRows = kParamTiles[kTile].rows, kColumns = kParamTiles[kTile].columns;
  static constexpr int kLeft = kRows / kBoxSide, kRight = kColumns / kBoxSide;
  static constexpr int kStages = (200 << 10) / ((kLeft + kRight) * sizeof(Box));
  static constexpr int kMultiplyingWarps = kLeft * kWarpgroup / kWarp,
                       kConsumers = kMultiplyingWarps + kSummingWarps;

  struct {
    Box left[kLeft], right[kRight];
  } stages[kStages];
  Mbarrier full[kStages], empty[kStages];

  static constexpr int kMostChunks =
      CeilDiv(Max(kRows, kColumns) / 8, kSummingWarps* kFewestParamTilesK);
  static_assert(8 * kMostChunks <= kColumns / 2, "the sums of the bias must fit a warp's Sums");

  using Position = RingPosition<kStages>;
  using Sums = float[kColumns / 2];

  DEVICE void Produce(const TensorMaps& maps, const Item& item, int steps, Position& at) {
    for (int step = item.split; step < steps; step += item.splits, at.Advance()) {
      auto& stage = stages[at.stage];
      Mbarrier* arrived = &full[at.stage];
      empty[at.stage].Wait(at.parity ^ 1);
      arrived->ArriveAndExpect(sizeof(stage));
      const auto copy = [&](Box& box, const CUtensorMap& map, int column) {
        CopyBox(&box, map, column, step * kBoxSide, arrived);
      };
      for (int i = 0; i < kLeft; ++i)
        copy(stage.left[i], maps.left, item.down * kRows + i * kBoxSide);
      for (int i = 0; i < kRight; ++i)
        copy(stage.right[i], maps.right, item.across * kColumns + i * kBoxSide);
    }
  }

  DEVICE void Multiply(const LinearV2Grad& linear, const LinearPlan& plan, const Item& item,
                       int steps, Position& at) {
    const int group = Uniform(threadIdx.x / kWarpgroup);
    Sums sums = {};
    Carry<kMultiplyingWarps * kWarp, kColumns / 2> carry(plan.carries);
    for (int left = CeilDiv(steps - item.split, item.splits);;) {
      const int run = left / CeilDiv(left, kLongestRun);
      MultiplyRun(sums, group, run, at);
      if ((left -= run) == 0) break;
      carry.TakeFrom(sums);
    }
    carry.AddTo(sums);
    if (!Gather(sums, plan)) return;

    if (item.splits > plan.cluster) {
      StorePartialTile(sums, plan.weight_sums + item.partial * kRows * kColumns);
    } else {
      StoreRounded(sums, static_cast<T*>(linear.weight_grad), linear.weight_rows(),
                   linear.weight_stride(), item.down * kRows + group * kBoxSide,
                   item.across * kColumns);
    }
  }

  // The summing warps of all the tiles along k take the chunks of 8 columns in turn. A lane reads
  // two rows of each.
  DEVICE void SumColumns(const LinearV2Grad& linear, const LinearPlan& plan, const Item& item,
                         int steps, Position& at) {
    const bool is_left = linear.transpose_weight;
    const int tile_k = is_left ? item.across : item.down,
              tile_n = is_left ? item.down : item.across;
    const int chunks = (is_left ? kRows : kColumns) / 8, lane = threadIdx.x % kWarp;
    const int first = (threadIdx.x / kWarp - kMultiplyingWarps) * plan.tiles_k + tile_k;
    const auto for_each_chunk = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kMostChunks; ++i) {
        const int chunk = first + i * kSummingWarps * plan.tiles_k;
        if (chunk >= chunks) break;
        body(8 * i, chunk);
      }
    };

    Sums sums = {};
    for (int step = item.split; step < steps; step += item.splits, at.Advance()) {
      const Box* boxes = is_left ? stages[at.stage].left : stages[at.stage].right;
      full[at.stage].Wait(at.parity);
      for_each_chunk([&](int own, int chunk) {
        const uint8_t* top = boxes[chunk / 8].bytes + Swizzled(lane, chunk % 8);
        const auto a = Vector<T, 8>::Load(top), b = Vector<T, 8>::Load(top + sizeof(Box) / 2);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[own + i] += a[i] + b[i];
      });
      __syncwarp();
      Release(at.stage);
    }
    if (!Gather(sums, plan)) return;

    for_each_chunk([&](int own, int chunk) {
      const auto totals = Vector<float, 8>::From([&](int i) { return WarpSum(sums[own + i]); });
      const int column = (tile_n * chunks + chunk) * 8;
      if (column >= linear.n) return;
      if (plan.leaves_partials()) {  // A whole tile leaves zeros for the splits that it lacks.
        for (int split = item.split + lane * item.splits; split < plan.splits;
             split += kWarp * item.splits) {
          (split == item.split ? totals : Vector<float, 8>{})
              .Store(plan.bias_sums + split * linear.n + column);
        }
      } else if (lane == 0) {
        Vector<T, 8>::From([&](int i) {
          return totals[i];
        }).Store(static_cast<T*>(linear.bias_grad) + column);
      }
    });
  }

 private:
  DEVICE void MultiplyRun(Sums& sums, int group, int steps, Position& at) {
    Pin(sums);
    int previous = -1;
    for (int step = 0; step < steps; ++step, at.Advance()) {
      const auto& stage = stages[Uniform(at.stage)];
      full[at.stage].Wait(at.parity);
      WgmmaFence();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        WgmmaShared<T, true, true>(sums, stage.left[group].Down(slice), stage.right[0].Down(slice));
      }
      WgmmaCommit();
      WgmmaWait<1>();
      if (previous >= 0) Release(previous);
      previous = at.stage;
    }
    WgmmaWait<0>();
    Pin(sums);
    Release(previous);
  }

  DEVICE void Release(int stage) {
    if (threadIdx.x % kWarp == 0) empty[stage].Arrive();
  }

  // Returns whether this warp is the one to store its sums.
  DEVICE bool Gather(Sums& sums, const LinearPlan& plan) {
    return plan.cluster == 1 || SumOverCluster<kConsumers, 2>(sums, 2, stages);
  }
};

template <typename Block>
__global__ void __launch_bounds__((Block::kConsumers + 1) * kWarp, 1)
    LinearV2GradWgradBias(const __grid_constant__ TensorMaps maps,
                          const __grid_constant__ LinearV2Grad linear,
                          const __grid_constant__ LinearPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  Block& block = *reinterpret_cast<Block*>(memory);
  if (threadIdx.x < Block::kStages) {
    block.full[threadIdx.x].Init(1);
    block.empty[threadIdx.x].Init(Block::kConsumers);
    FenceBeforeTma();
  }
  if (threadIdx.x == kWarp) PrefetchMap(maps.left), PrefetchMap(maps.right);
  __syncthreads();
  WaitForPreviousKernel();

  const int steps = CeilDiv(linear.m, kBoxSide);
  const auto for_each_item = [&](auto body) {
    typename Block::Position at;
    for (int index = blockIdx.x; index < plan.items(); index += gridDim.x) {
      body(Item::At(linear, plan, index), at);
    }
  };
  const int warp = Uniform(threadIdx.x / kWarp);
  if (warp < Block::kMultiplyingWarps) {
    for_each_item(
        [&](const Item& item, auto& at) { block.Multiply(linear, plan, item, steps, at); });
  } else if (warp < Block::kConsumers) {
    for_each_item(
        [&](const Item& item, auto& at) { block.SumColumns(linear, plan, item, steps, at); });
  } else if (threadIdx.x % kWarp == 0) {
    for_each_item([&](const Item& item, auto& at) { block.Produce(maps, item, steps, at); });
    LetNextKernelStart();
  }
#else
  __trap();
#endif
}

template <typename T, int kTile = 0>
Status LaunchTile(const TensorMaps& maps, const LinearV2Grad& linear, const LinearPlan& plan,
                  const Queue& queue) {
  if constexpr (kTile + 1 < std::size(kParamTiles)) {
    if (plan.tile != kTile) return LaunchTile<T, kTile + 1>(maps, linear, plan, queue);
  }
  using Shared = Block<T, kTile>;
  const Grid grid{Min(plan.items(), queue.gpu.sm_count), (Shared::kConsumers + 1) * kWarp,
                  sizeof(Shared), plan.cluster, Start::kEarly};
  RETURN_IF_ERROR(LaunchKernel(LinearV2GradWgradBias<Shared>, grid, queue, maps, linear, plan));
  if (!plan.leaves_partials()) return {};
  return LaunchReduceSplits<T, Shared::kRows, Shared::kColumns>(linear, plan, queue);
}

}  // namespace

Status LaunchFusedWgradBias(const LinearV2Grad& linear, const LinearPlan& plan,
                            const Queue& queue) {
  TensorMaps maps;
  RETURN_IF_ERROR(MapBoxes(&maps.left, linear.input, linear.m, linear.k));
  RETURN_IF_ERROR(MapBoxes(&maps.right, linear.out_grad, linear.m, linear.n));
  if (linear.transpose_weight) std::swap(maps.left, maps.right);
  return DispatchHalf(linear.dtype, [&](auto type) {
    return LaunchTile<decltype(type)>(maps, linear, plan, queue);
  });
}

}  // namespace paddle_ext::linear
