// Rank attention. Row i of the table holds its rank r and, for each slot, a peer's rank f and row
// j. A (row, slot) pair is live when both ranks are positive. It then uses one [D, C] block of the
// parameter P[R * R, D, C], with block = (r - 1) * R + f - 1:
//
//   out[i]          = sum over the live slots of i        of x[j] @ P[block]
//   P_grad[block]   = sum over the live pairs of `block`  of outer(x[j], out_grad[i])
//   x_grad[j]       = sum over the live pairs that name j of out_grad[i] @ P[block]^T
#pragma once

#include "common/gpu.h"

namespace paddle_ext {
struct Call;
}

namespace paddle_ext::rank_attention {

struct RankTable {
  const void* data;  // [rows, 2 * max_rank + 1]
  bool int64;
  int rows, max_rank;

  // What Block() returns besides a block: the two numbers after the last one.
  HOST_DEVICE int dead() const { return max_rank * max_rank; }
  HOST_DEVICE int out_of_range() const { return dead() + 1; }
  HOST_DEVICE int pairs() const { return rows * max_rank; }

  HOST_DEVICE int64_t At(int row, int column) const {
    const int64_t index = int64_t{row} * (2 * max_rank + 1) + column;
    return int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int*>(data)[index];
  }
  HOST_DEVICE int64_t Rank(int row) const { return At(row, 0); }
  HOST_DEVICE int64_t PeerRank(int row, int slot) const { return At(row, 2 * slot + 1); }
  HOST_DEVICE int64_t Peer(int row, int slot) const { return At(row, 2 * slot + 2); }

  HOST_DEVICE int Block(int row, int slot) const {
    const int64_t rank = Rank(row), peer_rank = PeerRank(row, slot), peer = Peer(row, slot);
    if (rank > max_rank) return out_of_range();
    if (rank < 1 || peer_rank < 1) return dead();
    if (peer_rank > max_rank || peer < 0 || peer >= rows) return out_of_range();
    return (rank - 1) * max_rank + peer_rank - 1;
  }

  HOST_DEVICE bool InRange(int row) const {
    bool in_range = true;
    for (int slot = 0; slot < max_rank; ++slot) in_range &= Block(row, slot) != out_of_range();
    return in_range;
  }
};

struct RankProblem {
  Dtype dtype;
  RankTable table;
  int64_t d, c;
  bool allow_tf32;
};

// out from x; or, when `transposed`, x_grad from out_grad.
struct RankProduct : RankProblem {
  bool transposed;
  const void *in, *param;
  void* out;

  HOST_DEVICE int64_t depth() const { return transposed ? c : d; }
  HOST_DEVICE int64_t width() const { return transposed ? d : c; }
};

struct RankAttentionGrad : RankProblem {
  const void* features;  // x; or, when `gathered`, input_help, which has a row for each pair.
  bool gathered;
  const void* out_grad;
  void* param_grad;
};

// A row of input_help has R parts. Part p holds the features of slot p, as upstream's does, or the
// sum of those of the peers of rank p + 1. The two agree where slot s holds rank s + 1.
enum class HelpOrder { kBySlot, kByRank };

// Upstream's helper outputs, padded to `padded_rows` rows.
struct RankHelpers : RankProblem {
  HelpOrder order;
  int64_t padded_rows;
  const void* x;
  void *input_help, *ins_rank;

  // Calls `add(block, slot)` for each slot that goes into a part of a row of input_help. A slot
  // with an index out of range has no rank, and stays in its own part.
  template <typename Add>
  HOST_DEVICE void ForEachSlotOf(HelpOrder by, int row, int part, Add add) const {
    if (row >= table.rows) return;
    const auto visit = [&](int slot) {
      const int block = table.Block(row, slot);
      if (block == table.dead()) return;
      const bool moves = by == HelpOrder::kByRank && block != table.out_of_range();
      if ((moves ? table.PeerRank(row, slot) - 1 : slot) == part) add(block, slot);
    };
    if (by == HelpOrder::kBySlot) return visit(part);
    for (int slot = 0; slot < table.max_rank; ++slot) visit(slot);
  }
};

// The table in which slot s of every row holds rank s + 1, from `ins_rank` alone. It describes an
// input_help that is ordered by rank, whose empty parts are zeros.
struct SlotTable {
  Dtype dtype;
  int64_t rows;
  int max_rank;
  const void* ins_rank;
  int* table;

  template <typename T>
  HOST_DEVICE void WriteRow(int64_t row) const {
    const T rank = static_cast<const T*>(ins_rank)[row];
    int* entries = table + row * (2 * max_rank + 1);
    entries[0] = rank >= 1 && rank <= max_rank ? static_cast<int>(rank) : 0;
    for (int slot = 0; slot < max_rank; ++slot) {
      entries[2 * slot + 1] = slot + 1;
      entries[2 * slot + 2] = 0;
    }
  }
};

// The forward op's last step.
void RunForward(const Call& call, HelpOrder order);

// The GPU's counters for the R * R buckets must fit a block's shared memory.
inline constexpr int kMaxGpuRank = 32;

inline const KernelName kGatherKernel{"gather"};

Choice Choose(const RankProduct& product, const Gpu& gpu);
Choice Choose(const RankAttentionGrad& grad, const Gpu& gpu);
inline Choice Choose(const RankHelpers&, const Gpu&) { return {kGatherKernel}; }
inline Choice Choose(const SlotTable&, const Gpu&) { return {kGatherKernel}; }

// The CPU kernels need a table with nothing out of range.
void RunOnCpu(const RankProduct& product);
void RunOnCpu(const RankAttentionGrad& grad);
void RunOnCpu(const RankHelpers& helpers);
void RunOnCpu(const SlotTable& job);

Status Launch(const RankProduct& product, const Queue& queue);
Status Launch(const RankAttentionGrad& grad, const Queue& queue);
Status Launch(const RankHelpers& helpers, const Queue& queue);
Status Launch(const SlotTable& job, const Queue& queue);

}  // namespace paddle_ext::rank_attention
