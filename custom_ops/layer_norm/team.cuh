// What the norm kernels share: a thread's place in its team, sums over the team, and parameters.
#pragma once

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "layer_norm/layer_norm.h"

namespace paddle_ext {

template <typename A>
struct alignas(2 * sizeof(A)) Pair {
  A first, second;
};

inline Grid GridOf(const Teams& teams, int64_t clusters, int shared_bytes = 0) {
  return {clusters * teams.cluster, teams.threads(), shared_bytes, teams.cluster};
}

// Every thread of the cluster constructs one, and all call Sum() equally often.
template <typename A>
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

  // Once before the first Sum(); best after the first loads have been issued.
  DEVICE void Connect() {
    if (shape_.cluster == 1) return;
    if (threadIdx.x < 2) Shared().arrived[threadIdx.x].Init(1);
    SyncClusterAfterInit();
  }

  // Warps post their sums in slots, and each then adds all the slots. Rounds alternate between two
  // sets of slots: no warp can be two rounds ahead of another, so one barrier a round is enough.
  DEVICE Pair<A> Sum(Pair<A> value) {
    value = {WarpSum(value.first, shape_.lanes), WarpSum(value.second, shape_.lanes)};
    if (shape_.lanes <= kWarp) return value;

    const int warps = shape_.lanes / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const int count = warps * shape_.cluster, set = round_ % 2;
    Pair<A>* slots = Shared().slots[set];
    if (shape_.cluster == 1) {
      if (lane == 0) slots[warp] = value;
      SyncNamed(1 + in_block_, shape_.lanes);
    } else {
      Mbarrier* arrived = &Shared().arrived[set];
      if (threadIdx.x == 0) arrived->ArriveAndExpect(count * sizeof(value));
      if (lane < shape_.cluster) Send(lane, &slots[rank_ * warps + warp], value, arrived);
      arrived->Wait(round_ / 2 % 2);
    }
    ++round_;

    value = {};
    for (int slot = lane % 8; slot < count; slot += 8) {
      const Pair<A> posted = slots[in_block_ * warps + slot];
      value = {value.first + posted.first, value.second + posted.second};
    }
    return {WarpSum(value.first, 8), WarpSum(value.second, 8)};
  }

 private:
  struct Storage {
    Pair<A> slots[2][kMaxCluster * kMaxTeamLanes / kWarp];
    Mbarrier arrived[2];
  };

  static DEVICE Storage& Shared() {
    __shared__ Storage storage;
    return storage;
  }

  static DEVICE void Send(int rank, Pair<A>* slot, Pair<A> value, Mbarrier* arrived) {
    if constexpr (sizeof(A) == 4) {
      SendToBlock(rank, slot, BitCast<uint64_t>(value), arrived);
    } else {
      SendToBlock(rank, &slot->first, BitCast<uint64_t>(value.first), arrived);
      SendToBlock(rank, &slot->second, BitCast<uint64_t>(value.second), arrived);
    }
  }

  Teams shape_;
  int in_block_, rank_;
  unsigned round_ = 0;
};

// N values of a parameter from `column` on, which is a multiple of N; or `absent` without one.
template <typename T, int N>
DEVICE Vector<Acc<T>, N> LoadParameter(const NormProblem& norm, const void* parameter,
                                       int64_t column, Acc<T> absent) {
  using Wide = Vector<Acc<T>, N>;
  if (!parameter) return Wide::From([&](int) { return absent; });
  if (sizeof(T) > 2 || norm.param_dtype != norm.dtype) {
    return Wide::Load(static_cast<const Acc<T>*>(parameter) + column);
  }
  const auto narrow = Vector<T, N>::Load(static_cast<const T*>(parameter) + column);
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

}  // namespace paddle_ext
