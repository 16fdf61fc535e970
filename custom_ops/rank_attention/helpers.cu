// Upstream's helper outputs: input_help[i, part] = the sum of x[peer] over the slots of that part
// (see HelpOrder), and ins_rank[i] = rank. A thread writes N elements of one part. A slot with an
// index out of range gives NaN.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {
namespace {

// The order is a template parameter, because by slot a part is a plain copy.
template <typename T, int N, HelpOrder kOrder>
struct SumPeers {
  RankHelpers job;

  DEVICE void operator()(int64_t index) const {
    const RankTable& table = job.table;
    const int64_t pair = index / (job.d / N), column = index * N - pair * job.d;
    const int row = pair / table.max_rank, part = pair % table.max_rank;
    const T* x = static_cast<const T*>(job.x) + column;
    Vector<T, N> sum{};
    int terms = 0;
    job.ForEachSlotOf(kOrder, row, part, [&](int block, int slot) {
      const auto peer = block < table.dead() ? Vector<T, N>::Load(x + table.Peer(row, slot) * job.d)
                                             : Vector<T, N>::From([](int) { return NAN; });
      sum = terms++ ? Vector<T, N>::From([&](int i) { return sum[i] + peer[i]; }) : peer;
    });
    sum.Store(static_cast<T*>(job.input_help) + index * N);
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
      const int64_t count = job.padded_rows * job.table.max_rank * job.d / size();
      return job.order == HelpOrder::kBySlot
                 ? LaunchForEach(count, queue, SumPeers<T, size(), HelpOrder::kBySlot>{job})
                 : LaunchForEach(count, queue, SumPeers<T, size(), HelpOrder::kByRank>{job});
    });
  });
}

}  // namespace paddle_ext::rank_attention
