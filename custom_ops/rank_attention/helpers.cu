// Upstream's helper outputs: input_help[i, slot] = x[peer] for a live slot, and ins_rank[i] = rank.
// A thread copies N elements of one slot. A slot with an index out of range is NaN.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {
namespace {

template <typename T, int N>
struct GatherPeers {
  RankHelpers job;

  DEVICE void operator()(int64_t index) const {
    const RankTable& table = job.table;
    const int64_t pair = index / (job.d / N), column = index * N - pair * job.d;
    const int row = pair / table.max_rank, slot = pair % table.max_rank;
    const int block = row < table.rows ? table.Block(row, slot) : table.dead();
    auto values = Vector<T, N>::From([&](int) { return block == table.dead() ? 0 : NAN; });
    if (block < table.dead()) {
      values =
          Vector<T, N>::Load(static_cast<const T*>(job.x) + table.Peer(row, slot) * job.d + column);
    }
    values.Store(static_cast<T*>(job.input_help) + index * N);
  }
};

template <typename T>
struct CopyRanks {
  RankHelpers job;

  DEVICE void operator()(int64_t row) const {
    static_cast<T*>(job.ins_rank)[row] = row < job.table.rows ? job.table.Rank(row) : -1;
  }
};

template <typename T>
struct WriteSlots {
  SlotTable job;

  DEVICE void operator()(int64_t row) const { job.WriteRow<T>(row); }
};

}  // namespace

Status Launch(const SlotTable& job, const Queue& queue) {
  return DispatchWide(job.dtype, [&](auto type) {
    return LaunchForEach(job.rows, queue, WriteSlots<decltype(type)>{job});
  });
}

Status Launch(const RankHelpers& job, const Queue& queue) {
  return DispatchWide(job.dtype, [&](auto type) {
    using T = decltype(type);
    RETURN_IF_ERROR(LaunchForEach(job.padded_rows, queue, CopyRanks<T>{job}));
    return DispatchVectorSize<T>(job.d, [&](auto size) {
      return LaunchForEach(job.padded_rows * job.table.max_rank * job.d / size(), queue,
                           GatherPeers<T, size()>{job});
    });
  });
}

}  // namespace paddle_ext::rank_attention
