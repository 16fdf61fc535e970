// What the norm kernels share: a thread's place in its team, sums over the team, and parameters.
#pragma once

#include "common/launch.cuh"
#include "common/partial_sums.h"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "layer_norm/layer_norm.h"

namespace paddle_ext::layer_norm {

template <typename A>
struct alignas(2 * sizeof(A)) Pair {
  A first, second;
};

inline Grid GridOf(const Teams& teams, int64_t clusters, int shared_bytes = 0) {
  return {clusters * teams.cluster, teams.threads(), shared_bytes, teams.cluster};
}

// Finishes the parameter gradients from `count` partial rows of [scale or bias][width].
inline Status AddPartials(const LayerNormGrad& norm, const void* partials, int64_t count,
                          const Queue& queue) {
  const void* second = Advance(partials, norm.width, AccumulatorOf(norm.dtype));
  const PartialRun scale{partials, count, 2 * norm.width, norm.width, norm.scale_grad};
  const PartialRun bias{second, count, 2 * norm.width, norm.width, norm.bias_grad};
  return Launch(PartialSums{norm.param_dtype, {scale, bias}}, queue);
}

// Every thread of the cluster constructs one, and all call Sum() equally often. With kOwnBarrier
// the teams of a block do not wait for each other, but an SM then holds only four blocks.
template <typename A, bool kOwnBarrier = false>
class Team {
 public:
  DEVICE explicit Team(const Teams& shape)
      : shape_(shape),
        in_block_(threadIdx.x / shape.lanes),
        rank_(blockIdx.x & (shape.cluster - 1)) {}

  DEVICE int in_block() const { return in_block_; }
  DEVICE int rank() const { return rank_; }  // The block's place in its cluster.
  DEVICE int cluster_id() const { return blockIdx.x >> (__ffs(shape_.cluster) - 1); }
  DEVICE int64_t id() const { return int64_t{cluster_id()} * shape_.teams + in_block_; }
  DEVICE int size() const { return shape_.lanes * shape_.cluster; }
  DEVICE int lane() const { return (rank_ - in_block_) * shape_.lanes + threadIdx.x; }

  // Call this once before the first Sum(), and best after the first loads have been issued.
  DEVICE void Connect() {
    if (shape_.cluster == 1) return;
    // This is a loop because compute-sanitizer takes a predicated Init for one by every thread.
#pragma unroll 1
    for (int set = threadIdx.x; set < 2; set += blockDim.x) Shared().arrived[set].Init(1);
    SyncClusterAfterInit();
  }

  // Even lanes sum the first number and odd lanes the second. Warps post their sums in slots, and
  // each then adds all the slots. Rounds alternate between two sets of slots: no warp can be two
  // rounds ahead of another, so one barrier a round is enough.
  DEVICE Pair<A> Sum(Pair<A> pair) {
    const int lane = threadIdx.x % kWarp, odd = lane % 2;
    A value = (odd ? pair.second : pair.first) + Swap(odd ? pair.first : pair.second, 1);
    value = SumAlike(value, shape_.lanes);
    if (shape_.lanes > kWarp) {
      const int set = round_ % 2, posts = shape_.lanes / kWarp * 2,
                post = threadIdx.x / kWarp * 2 + odd;
      A* slots = Shared().slots[set];
      if (shape_.cluster == 1) {
        if (lane < 2) slots[post] = value;
        kOwnBarrier ? SyncNamed(1 + in_block_, shape_.lanes) : __syncthreads();
        value = lane < posts ? slots[in_block_ * posts + lane] : 0;
      } else {
        Mbarrier* arrived = &Shared().arrived[set];
        if (threadIdx.x == 0) arrived->ArriveAndExpect(shape_.cluster * posts * sizeof(A));
        if (lane / 2 < shape_.cluster)
          SendToBlock(lane / 2, &slots[rank_ * kWarp + post], value, arrived);
        arrived->Wait(round_ / 2 % 2);
        value = 0;
#pragma unroll
        for (int rank = 0; rank < kMaxCluster; ++rank) {
          if (lane < posts && rank < shape_.cluster) value += slots[rank * kWarp + lane];
        }
      }
      ++round_;
      value = SumAlike(value, kWarp);
    }
    const A other = Swap(value, 1);
    return {odd ? other : value, odd ? value : other};
  }

 private:
  struct Storage {
    A slots[2][kMaxCluster * kWarp];
    Mbarrier arrived[2];
  };

  static DEVICE Storage& Shared() {
    __shared__ Storage storage;
    return storage;
  }

  static DEVICE A Swap(A value, int gap) { return __shfl_xor_sync(~0u, value, gap); }

  // The sum over the lanes of this one's parity, in each run of `lanes` lanes.
  static DEVICE A SumAlike(A value, int lanes) {
#pragma unroll
    for (int gap = 2; gap < kWarp; gap *= 2) {
      const A other = Swap(value, gap);
      if (gap < lanes) value += other;
    }
    return value;
  }

  Teams shape_;
  int in_block_, rank_;
  unsigned round_ = 0;
};

// N values of scale from `column` on, which is a multiple of N.
template <typename T, int N>
DEVICE Vector<Acc<T>, N> LoadScaleVector(const LayerNormGrad& norm, int64_t column) {
  using Wide = Vector<Acc<T>, N>;
  if (!norm.scale) return Wide::From([](int) { return 1; });
  if (sizeof(T) > 2 || norm.param_dtype != norm.dtype) {
    return Wide::Load(static_cast<const Acc<T>*>(norm.scale) + column);
  }
  const auto narrow = Vector<T, N>::Load(static_cast<const T*>(norm.scale) + column);
  return Wide::From([&](int i) { return narrow[i]; });
}

// A row's saved statistics, as {mean, variance}.
template <typename A>
DEVICE Pair<A> LoadStatistics(const LayerNormGrad& norm, int64_t row) {
  return {norm.mean ? static_cast<const A*>(norm.mean)[row] : 0,
          static_cast<const A*>(norm.variance)[row]};
}

template <typename A>
DEVICE A RstdOf(const LayerNormGrad& norm, A variance) {
  return norm.variance_is_rstd ? variance : rsqrt(variance + static_cast<A>(norm.epsilon));
}

}  // namespace paddle_ext::layer_norm
