// The mainloop (tile_gemm.cuh) for Hopper. Each stage of the ring passes through three roles:
//
//   warpgroup 0          runs the job, and fetches its steps
//   warpgroup 1          splits B (wgmma_engine.cuh), into a shorter ring of its own
//   warpgroups 2 and 3   split A, multiply, and store the tile
//
// Only the first knows the job. A stage tells the others what to do with it, so the ring stays full
// from one product to the next, and from one tile to the next. B must be MN-major.
#pragma once

#include "rank_attention/wgmma_engine.cuh"

namespace paddle_ext::rank_attention {

inline constexpr int kSm90Threads = 4 * kWarpgroup;

template <int kTileColumns, typename Job>
class MainloopSm90 {
  using Engine = WgmmaEngine<kTileColumns>;
  enum class Order { kMultiply, kStore, kStop };

 public:
  using Element = float;
  static constexpr int kRows = Engine::kRows, kColumns = kTileColumns;
  static constexpr bool kIsPersistent = true;
  static constexpr int kStages = kColumns <= 128 ? 8 : 7, kSplits = 3;

  struct Shared {
    typename Engine::SplitB splits[kSplits];
    struct {
      union {
        Stage<float, kRows, Job::kDepthLastInA> a;
        int rows[kRows];  // For Order::kStore, as `target` is.
      };
      typename Engine::StageOfB b;
      Target<float> target;
      Order order;
    } stages[kStages];
    typename Engine::Patch patches[Engine::kWarps];
    Mbarrier fetched[kStages], split[kStages], empty[kStages];
  };

  // Every thread of the block makes one, and then takes its role.
  DEVICE explicit MainloopSm90(Shared& shared) : shared_(shared) {
    if (threadIdx.x < kStages) {
      // Every thread arrives for itself, as racecheck needs, and a fetcher again for its copies.
      shared.fetched[threadIdx.x].Init(2 * kFetchThreads);
      shared.split[threadIdx.x].Init(kWarpgroup);
      shared.empty[threadIdx.x].Init(kSm90Threads - kFetchThreads);
    }
    __syncthreads();
  }

  template <typename Fetch>
  DEVICE void Accumulate(int depth, Fetch fetch) {
    SyncFetchers();
#pragma unroll 1
    for (int first = 0; first < depth; first += kStepDepth<float>) {
      Send(Order::kMultiply, [&](auto& stage) { fetch(stage.a, stage.b, first); });
    }
    SyncFetchers();
  }

  DEVICE void Store(const Target<float>& target, int row) {
    Send(Order::kStore, [&](auto& stage) {
      stage.rows[threadIdx.x] = row;
      if (threadIdx.x == 0) stage.target = target;
    });
    SyncFetchers();
  }

  DEVICE void RunJob(const Job& job) {
    job(*this);
    Send(Order::kStop, [](auto&) {});
    CommitCopies();
    WaitForCopies<0>();
  }

  // A slot for the split B is free once the stage that is kSplits earlier is empty.
  DEVICE void RunSplitter() {
    RingPosition<kStages> earlier{kStages - kSplits, 1};
    for (Order order{}; order != Order::kStop; earlier.Advance()) {
      shared_.empty[earlier.stage].Wait(earlier.parity);
      order = Receive();
      if (order == Order::kMultiply) {
        Engine::Split(shared_.stages[at_.stage].b, shared_.splits[slot_.stage], at_.stage);
      }
      shared_.split[at_.stage].Arrive();
      PassOn(shared_.empty);
    }
  }

  DEVICE void RunMultiplier(const Job& job) {
    while (true) {
      Engine engine;
      const auto receive = [&] {
        const Order order = Receive();
        engine.Load(shared_.stages[at_.stage].a);
        shared_.split[at_.stage].Wait(at_.parity);
        return order;
      };
      Order order = receive();
      while (order == Order::kMultiply) {
        engine.Start(shared_.splits[slot_.stage]);
        Mbarrier& done = shared_.empty[at_.stage];
        Advance();
        order = receive();
        engine.Finish();
        done.Arrive();
      }
      if (order == Order::kStop) return;

      const Target<float> target = shared_.stages[at_.stage].target;
      const int* rows = shared_.stages[at_.stage].rows;
      const bool has_nan =
          engine.Store(target, rows, shared_.patches[threadIdx.x / kWarp % Engine::kWarps]);
      if constexpr (Job::kRecomputes) {
        for (int r = 0; r < Engine::kWarpRows && has_nan; ++r) {
          RecomputeNans<kColumns>(job, target, rows[Engine::TileRow(r)]);
        }
      }
      PassOn(shared_.empty);
    }
  }

 private:
  template <typename Fill>
  DEVICE void Send(Order order, Fill fill) {
    shared_.empty[at_.stage].Wait(at_.parity ^ 1);
    fill(shared_.stages[at_.stage]);
    if (threadIdx.x == 0) shared_.stages[at_.stage].order = order;
    shared_.fetched[at_.stage].ArriveAfterCopies();
    PassOn(shared_.fetched);
  }

  DEVICE Order Receive() {
    shared_.fetched[at_.stage].Wait(at_.parity);
    return shared_.stages[at_.stage].order;
  }

  DEVICE void PassOn(Mbarrier* barriers) {
    barriers[at_.stage].Arrive();
    Advance();
  }

  DEVICE void Advance() { at_.Advance(), slot_.Advance(); }

  Shared& shared_;
  RingPosition<kStages> at_;
  RingPosition<kSplits> slot_;
};

template <int kColumns, typename Job>
__global__ void __launch_bounds__(kSm90Threads, 1) GemmSm90(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Gemm = MainloopSm90<kColumns, Job>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Gemm gemm(*reinterpret_cast<typename Gemm::Shared*>(memory));
  constexpr int kForMultiplier = kColumns > 128 ? 208 : 184,
                kForSplitter = kColumns > 128 ? 40 : 56;
  const int warpgroup = Uniform(threadIdx.x / kWarpgroup);
  if (warpgroup == 0) {
    GiveUpRegisters<512 - 2 * kForMultiplier - kForSplitter>();
    gemm.RunJob(job);
  } else if (warpgroup == 1) {
    GiveUpRegisters<kForSplitter>();
    gemm.RunSplitter();
  } else {
    TakeRegisters<kForMultiplier>();
    gemm.RunMultiplier(job);
  }
#else
  __trap();
#endif
}

template <int kColumns, typename Job>
Status LaunchSm90(const Job& job, int64_t blocks, const Queue& queue) {
  const Grid grid{blocks, kSm90Threads, sizeof(typename MainloopSm90<kColumns, Job>::Shared), 1,
                  Start::kEarly};
  return LaunchKernel(GemmSm90<kColumns, Job>, grid, queue, job);
}

}  // namespace paddle_ext::rank_attention
