// All three gradients of a narrow linear layer (linear.h) from one read of out_grad, for Hopper.
//
// Such a layer is bound by memory. A block takes 128 values of k, all of n, and every `slabs`-th
// step of 64 rows; its part of the weight stays in shared memory. TMA brings each step's input and
// out_grad as boxes of 64 x 64. Each warpgroup owns 64 values of k: it writes their input_grad for
// the step, and adds to their weight_grad in registers. While wgmma runs, the threads of the first
// block along k sum the columns. The blocks' partial sums are then added in order.
#include "common/launch.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "linear/linear.h"

namespace paddle_ext {
namespace {

constexpr int kSide = 64, kThreads = 2 * kWarpgroup;
static_assert(kNarrowRows == kSide && kNarrowDepth == 2 * kSide);

struct alignas(1024) Box {
  uint8_t bytes[kSide * 128];

  // The descriptor of the slice-th 16 of the depth, which runs along the rows or down them.
  DEVICE uint64_t Along(int slice) const { return SwizzledDescriptor(SharedAddress(bytes)) + 2 * slice; }
  DEVICE uint64_t Down(int slice) const {
    return SwizzledDescriptor(SharedAddress(bytes), sizeof(Box)) + 128 * slice;
  }
};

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

// A lane holds two adjacent columns in each 8. Neighbours swap, so that four lanes store 32 bytes.
template <typename T>
DEVICE void StoreInputGrad(const float (&acc)[kSide / 2], const LinearGrad& linear, int64_t first_row, int first_k) {
  const int lane = threadIdx.x % kWarp, odd = lane % 2;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* values = acc + i / 2 * 8 + i % 2 * 2;
    const uint32_t left = NarrowPair<T>(values[0], values[1]), right = NarrowPair<T>(values[4], values[5]);
    const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
    const int64_t row = first_row + threadIdx.x % kWarpgroup / kWarp * 16 + i % 2 * 8 + lane / 4;
    const int k = first_k + i / 2 * 16 + odd * 8 + lane % 4 / 2 * 4;
    if (row < linear.m && k < linear.k) {
      *reinterpret_cast<uint2*>(static_cast<T*>(linear.input_grad) + row * linear.k + k) =
          odd ? uint2{other, right} : uint2{left, other};
    }
  }
}

template <bool kTransposed, int kCount>
DEVICE void StoreWeightSums(const float (&acc)[kCount], const LinearGrad& linear, int first_k, float* sums) {
  const int lane = threadIdx.x % kWarp, k_end = linear.k, n_end = linear.n;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int k = first_k + threadIdx.x % kWarpgroup / kWarp * 16 + i % 4 / 2 * 8 + lane / 4;
    const int n = i / 4 * 8 + lane % 4 * 2;
    if (k >= k_end || n >= n_end) continue;
    if constexpr (kTransposed) {
      sums[n * k_end + k] = acc[i], sums[(n + 1) * k_end + k] = acc[i + 1];
    } else {
      *reinterpret_cast<float2*>(sums + k * n_end + n) = {acc[i], acc[i + 1]};
    }
  }
}

template <typename T, int kBoxes, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    NarrowKernel(const __grid_constant__ TensorMaps maps, const __grid_constant__ LinearGrad linear, NarrowPlan plan, float* partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kStages = Shared<kBoxes>::kStages, kChunks = 8 * kBoxes, kRowGroups = kThreads / kChunks;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kBoxes>*>(memory);
  const int slab = blockIdx.x / plan.tiles, first_k = blockIdx.x % plan.tiles * kNarrowDepth;
  const int group = Uniform(threadIdx.x / kWarpgroup), steps = CeilDiv(linear.m, kSide);

  const auto fetch = [&](int stage, int step) {
    if (step >= steps) return;
    auto& to = shared.stages[stage];
    Mbarrier* arrived = &shared.full[stage];
    arrived->ArriveAndExpect(sizeof(to));
    for (int i = 0; i < 2; ++i) CopyBox(&to.input[i], maps.input, first_k + i * kSide, step * kSide, arrived);
    for (int i = 0; i < kBoxes; ++i) CopyBox(&to.out_grad[i], maps.out_grad, i * kSide, step * kSide, arrived);
  };
  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.full) barrier.Init(1);
    shared.has_weight.Init(1);
    PublishBarriers();
    shared.has_weight.ArriveAndExpect(sizeof(shared.weight));
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const int k = first_k + i / kBoxes * kSide, n = i % kBoxes * kSide;
      CopyBox(&shared.weight[i / kBoxes][i % kBoxes], maps.weight, kTransposed ? k : n, kTransposed ? n : k, &shared.has_weight);
    }
    for (int stage = 0; stage < kStages; ++stage) fetch(stage, slab + stage * plan.slabs);
  }
  __syncthreads();
  shared.has_weight.Wait(0);

  // For the bias, a thread takes one 16-byte chunk of columns in every kRowGroups-th row.
  const int chunk = threadIdx.x % kChunks, row_group = threadIdx.x / kChunks;
  const bool sums_bias = first_k == 0 && linear.bias_grad;
  float weight_sums[kBoxes * kSide / 2] = {}, bias_sums[8] = {};
  Pin(weight_sums);
  RingPosition<kStages> at;
  for (int step = slab; step < steps; step += plan.slabs, at.Advance()) {
    const auto& stage = shared.stages[at.stage];
    float input_grad[kSide / 2] = {};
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
      WgmmaShared<T, true, true>(weight_sums, stage.input[group].Down(slice), stage.out_grad[0].Down(slice));
    }
    WgmmaCommit();

    if (sums_bias) {
#pragma unroll
      for (int row = 0; row < kSide; row += kRowGroups) {
        const auto values = Vector<T, 8>::Load(stage.out_grad[chunk / 8].bytes + Swizzled(row + row_group, chunk % 8));
#pragma unroll
        for (int i = 0; i < 8; ++i) bias_sums[i] += values[i];
      }
    }
    WgmmaWait<1>();
    Pin(input_grad);
    StoreInputGrad<T>(input_grad, linear, int64_t{step} * kSide, first_k + group * kSide);
    WgmmaWait<0>();
    Pin(weight_sums);
    __syncthreads();
    if (threadIdx.x == 0) fetch(at.stage, step + kStages * plan.slabs);
  }

  LetNextKernelStart();
  float* sums = partials + slab * (linear.k + 1) * linear.n;
  StoreWeightSums<kTransposed>(weight_sums, linear, first_k + group * kSide, sums);
  if (!sums_bias) return;
  float* by_row_group = reinterpret_cast<float*>(memory);
#pragma unroll
  for (int i = 0; i < 8; ++i) by_row_group[threadIdx.x * 8 + i] = bias_sums[i];
  __syncthreads();
  if (threadIdx.x >= linear.n) return;
  float total = 0;
  for (int i = 0; i < kRowGroups; ++i) total += by_row_group[i * kChunks * 8 + threadIdx.x];
  sums[linear.k * linear.n + threadIdx.x] = total;
#endif
}

Status MapMatrix(CUtensorMap* map, const void* data, int64_t rows, int64_t columns) {
  return MakeTensorMap(map, data, {{columns, 2, kSide}, {rows, columns * 2, kSide}}, true);
}

}  // namespace

Status LaunchNarrow(const LinearGrad& linear, const NarrowPlan& plan, const Queue& queue) {
  const int64_t k = linear.k, n = linear.n;
  TensorMaps maps;
  RETURN_IF_ERROR(MapMatrix(&maps.input, linear.input, linear.m, k));
  RETURN_IF_ERROR(MapMatrix(&maps.out_grad, linear.out_grad, linear.m, n));
  RETURN_IF_ERROR(MapMatrix(&maps.weight, linear.weight, linear.transpose_weight ? n : k, linear.weight_stride()));
  RETURN_IF_ERROR(DispatchHalf(linear.dtype, [&](auto type) {
    return DispatchBool(linear.transpose_weight, [&](auto transposed) {
      using T = decltype(type);
      const auto launch = [&](auto kernel, int shared_bytes) {
        return LaunchKernel(kernel, {plan.tiles * plan.slabs, kThreads, shared_bytes}, queue, maps, linear, plan, static_cast<float*>(queue.workspace));
      };
      if (n <= kSide) return launch(NarrowKernel<T, 1, transposed()>, sizeof(Shared<1>));
      if (n <= 2 * kSide) return launch(NarrowKernel<T, 2, transposed()>, sizeof(Shared<2>));
      return launch(NarrowKernel<T, 4, transposed()>, sizeof(Shared<4>));
    });
  }));
  return Launch(PartialSums{linear.dtype, plan.slabs, queue.workspace, {k * n, n}, {linear.weight_grad, linear.bias_grad}}, queue);
}

}  // namespace paddle_ext
