// A mixture of experts on int2 weights: routing the tokens, the experts' layers, and the way back.
#pragma once

#include "wintx/wintx.h"

namespace paddle_ext {

// Which rows belong to which expert. `counts` is on the device.
struct ExpertRows {
  const int64_t* counts;
  int64_t experts, rows;
  // With a capacity, expert e has counts[e] rows from e * capacity on. With 0, its rows end at
  // counts[e], and start where those of the one before end.
  int64_t capacity;

  HOST_DEVICE int64_t First(int64_t e) const {
    return capacity ? e * capacity : e ? counts[e - 1] : 0;
  }
  HOST_DEVICE int64_t Size(int64_t e) const { return capacity ? counts[e] : counts[e] - First(e); }
  HOST_DEVICE bool IsValid(int64_t e) const {
    return counts[e] >= (capacity ? 0 : First(e)) && counts[e] <= (capacity ? capacity : rows);
  }
  HOST_DEVICE bool IsOwned(int64_t row) const {
    return capacity ? row % capacity < counts[row / capacity] : row < counts[experts - 1];
  }
};

// For each expert's rows:  h = T(x @ W1 + bias),  a = T(silu(h[:, :I]) * h[:, I:]),  out = T(a @
// W2). The weights are in FastDeploy's load-time layout (docs/formats.md). Rows of no expert are
// zero.
struct ExpertFfn {
  ExpertRows owners;
  WintxWeight up_gate, down;
  const void *x, *bias;
  void* out;

  int64_t hidden() const { return down.columns; }
  int64_t inner() const { return up_gate.columns / 2; }
};

// Each token goes to the top_k experts by softmax(logits) + bias, the lower index first among
// equals. Slot (token, j) is its j-th choice. `sorted` holds x's rows by expert, and within one by
// token.
struct MoeDispatch {
  Dtype dtype;
  int64_t tokens, width;
  int experts, top_k;
  bool normalize;  // Makes a token's weights add up to one.
  const void* x;
  const float *logits, *bias;
  void* sorted;
  int64_t* prefix_sum;
  float* weights;  // For each slot: its probability,
  int32_t* rows;   // and its row of `sorted`.

  HOST_DEVICE int64_t slots() const { return tokens * top_k; }
};

// out[token] = the sum over j of weights[token, j] * sorted[rows[token, j]].
struct MoeCombine {
  Dtype dtype;
  int64_t tokens, width, top_k, sorted_rows;
  const void* sorted;
  const float* weights;
  const int32_t* rows;
  void* out;
};

// Orders a token's experts: by score, with NaN last, and then by index. No key is zero.
HOST_DEVICE uint64_t RoutingKey(float score, int expert) {
  const uint32_t bits = BitCast<uint32_t>(score + 0.0f);
  const uint32_t order = score != score ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(expert);
}

HOST_DEVICE int ExpertOf(uint64_t key) { return ~static_cast<uint32_t>(key); }

// Up to a tile's tokens of one expert.
struct ExpertTile {
  int token, end_token, expert;
};

struct ExpertPlan {
  ProductPlan up_gate, down;  // Their tiles_down is an upper bound on the tiles.
  int* tile_count;
  ExpertTile* tiles;
  void* activations;
};

ExpertPlan Plan(const ExpertFfn& ffn, const Gpu& gpu, Arena& arena);

Choice Choose(const ExpertFfn& ffn, const Gpu& gpu);
inline Choice Choose(const MoeDispatch& job, const Gpu&) { return {"route", 4 * job.slots()}; }
inline Choice Choose(const MoeCombine&, const Gpu&) { return {"combine"}; }

void RunOnCpu(const ExpertFfn& ffn);
void RunOnCpu(const MoeDispatch& job);
void RunOnCpu(const MoeCombine& job);

Status Launch(const ExpertFfn& ffn, const Queue& queue);
Status Launch(const MoeDispatch& job, const Queue& queue);
Status Launch(const MoeCombine& job, const Queue& queue);

}  // namespace paddle_ext
