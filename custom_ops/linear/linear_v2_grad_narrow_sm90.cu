// All three gradients of a narrow linear layer (linear.h) from one read of out_grad, for Hopper.
//
// Such a layer is bound by memory. A block takes 128 values of k, all of n, and every `splits`-th
// step of 64 rows; its part of the weight stays in shared memory. TMA brings each step's input and
// out_grad as boxes of 64 x 64. Each warpgroup owns 64 values of k: it writes their input_grad for
// the step, and adds to their weight_grad in registers. While wgmma runs, a warp for each box sums
// the columns of out_grad; the blocks along k take the steps in turn for that.
#include "linear/boxes.cuh"

namespace paddle_ext::linear {
namespace {

constexpr int kThreads = kNarrowTile / kBoxSide * kWarpgroup;

template <int kBoxes>
struct Shared {
  static constexpr int kStages = kBoxes == 4 ? 3 : 5;
  Box weight[2][kBoxes];
  struct {
    Box input[2], out_grad[kBoxes];
  } stages[kStages];
  Mbarrier full[kStages], has_weight;
};

struct TensorMaps {
  CUtensorMap input, weight, out_grad;
};

// One warp's sums down the columns of boxes. A lane takes 8 columns of every fourth row.
template <typename T>
class BoxColumnSums {
 public:
  DEVICE void Add(const Box& box) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 4
    for (int row = 0; row < kBoxSide; row += 4) {
      const auto values = Vector<T, 8>::Load(box.bytes + Swizzled(row + lane / 8, lane % 8));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[i] += values[i];
    }
  }

  DEVICE void Store(float* row, int first, int width) {
    const int lane = threadIdx.x % kWarp, column = first + lane * 8;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums_[i] += __shfl_xor_sync(~0u, sums_[i], 8);
      sums_[i] += __shfl_xor_sync(~0u, sums_[i], 16);
    }
    if (lane < 8 && column < width) {
      Vector<float, 8>::From([&](int i) { return sums_[i]; }).Store(row + column);
    }
  }

 private:
  float sums_[8] = {};
};

// As StoreRounded, but keeps fp32, and may store the matrix's transpose.
template <bool kTransposed, int kCount>
DEVICE void StoreSums(const float (&acc)[kCount], float* matrix, int rows, int columns,
                      int first_row, int first_column) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int row = first_row + threadIdx.x % kWarpgroup / kWarp * 16 + i % 4 / 2 * 8 + lane / 4;
    const int column = first_column + i / 4 * 8 + lane % 4 * 2;
    if (row >= rows || column >= columns) continue;
    if constexpr (kTransposed) {
      matrix[column * rows + row] = acc[i], matrix[(column + 1) * rows + row] = acc[i + 1];
    } else {
      *reinterpret_cast<float2*>(matrix + row * columns + column) = {acc[i], acc[i + 1]};
    }
  }
}

template <typename T, int kBoxes, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    LinearV2GradNarrow(const __grid_constant__ TensorMaps maps,
                       const __grid_constant__ LinearV2Grad linear, LinearPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kStages = Shared<kBoxes>::kStages;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kBoxes>*>(memory);
  const int split = blockIdx.x / plan.tiles_k, tile_k = blockIdx.x % plan.tiles_k;
  const int first_k = tile_k * kNarrowTile, steps = CeilDiv(linear.m, kBoxSide);
  const int warp = Uniform(threadIdx.x / kWarp), group = warp / 4;

  const auto fetch = [&](int stage, int step) {
    if (step >= steps) return;
    auto& to = shared.stages[stage];
    Mbarrier* arrived = &shared.full[stage];
    arrived->ArriveAndExpect(sizeof(to));
    for (int i = 0; i < 2; ++i)
      CopyBox(&to.input[i], maps.input, first_k + i * kBoxSide, step * kBoxSide, arrived);
    for (int i = 0; i < kBoxes; ++i)
      CopyBox(&to.out_grad[i], maps.out_grad, i * kBoxSide, step * kBoxSide, arrived);
  };
  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.full) barrier.Init(1);
    shared.has_weight.Init(1);
    FenceBeforeTma();
    shared.has_weight.ArriveAndExpect(sizeof(shared.weight));
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const int k = first_k + i / kBoxes * kBoxSide, n = i % kBoxes * kBoxSide;
      CopyBox(&shared.weight[i / kBoxes][i % kBoxes], maps.weight, kTransposed ? k : n,
              kTransposed ? n : k, &shared.has_weight);
    }
    for (int stage = 0; stage < kStages; ++stage) fetch(stage, split + stage * plan.splits);
  }
  __syncthreads();
  shared.has_weight.Wait(0);

  const int bias_box = kThreads / kWarp - 1 - warp;
  BoxColumnSums<T> bias_sums;
  float weight_sums[kBoxes * kBoxSide / 2] = {};
  Pin(weight_sums);
  RingPosition<kStages> at;
  for (int step = split, turn = 0; step < steps; step += plan.splits, ++turn, at.Advance()) {
    const auto& stage = shared.stages[at.stage];
    float input_grad[kBoxSide / 2] = {};
    Pin(input_grad);
    shared.full[at.stage].Wait(at.parity);
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < 4 * kBoxes; ++i) {
      const Box& weight = shared.weight[group][i / 4];
      WgmmaShared<T, false, kTransposed>(input_grad, stage.out_grad[i / 4].Along(i % 4),
                                         kTransposed ? weight.Down(i % 4) : weight.Along(i % 4));
    }
    WgmmaCommit();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      WgmmaShared<T, true, true>(weight_sums, stage.input[group].Down(slice),
                                 stage.out_grad[0].Down(slice));
    }
    WgmmaCommit();

    if (bias_box < kBoxes && turn % plan.tiles_k == tile_k) bias_sums.Add(stage.out_grad[bias_box]);
    WgmmaWait<1>();
    Pin(input_grad);
    StoreRounded(input_grad, static_cast<T*>(linear.input_grad), linear.m, linear.k,
                 step * kBoxSide, first_k + group * kBoxSide);
    WgmmaWait<0>();
    Pin(weight_sums);
    __syncthreads();
    if (threadIdx.x == 0) fetch(at.stage, step + kStages * plan.splits);
  }

  LetNextKernelStart();
  StoreSums<kTransposed>(weight_sums, plan.weight_sums + split * linear.k * linear.n, linear.k,
                         linear.n, first_k + group * kBoxSide, 0);
  if (bias_box < kBoxes)
    bias_sums.Store(plan.bias_sums + blockIdx.x * linear.n, bias_box * kBoxSide, linear.n);
#else
  __trap();
#endif
}

}  // namespace

Status LaunchNarrow(const LinearV2Grad& linear, const LinearPlan& plan, const Queue& queue) {
  const int64_t k = linear.k, n = linear.n;
  TensorMaps maps;
  RETURN_IF_ERROR(MapBoxes(&maps.input, linear.input, linear.m, k));
  RETURN_IF_ERROR(MapBoxes(&maps.out_grad, linear.out_grad, linear.m, n));
  RETURN_IF_ERROR(
      MapBoxes(&maps.weight, linear.weight, linear.weight_rows(), linear.weight_stride()));
  return DispatchHalf(linear.dtype, [&](auto type) {
    return DispatchBool(linear.transpose_weight, [&](auto transposed) {
      using T = decltype(type);
      const auto launch = [&](auto kernel, int shared_bytes) {
        return LaunchKernel(kernel, {plan.items(), kThreads, shared_bytes}, queue, maps, linear,
                            plan);
      };
      if (n <= kBoxSide) return launch(LinearV2GradNarrow<T, 1, transposed()>, sizeof(Shared<1>));
      if (n <= 2 * kBoxSide)
        return launch(LinearV2GradNarrow<T, 2, transposed()>, sizeof(Shared<2>));
      return launch(LinearV2GradNarrow<T, 4, transposed()>, sizeof(Shared<4>));
    });
  });
}

}  // namespace paddle_ext::linear
