// The routing of a mixture of experts: the dispatch of tokens, and the combination of the results.
#pragma once

#include <cmath>

#include "common/gpu.h"

namespace paddle_ext::moe {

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

// A stable sort of the slots by their experts. A slot whose expert does not exist goes to expert 0
// with the weight NaN. Only the CPU can raise instead.
struct SortSlots {
  int64_t slots;
  int experts, top_k;
  Dtype id_dtype;  // int32 or int64.
  const void* ids;
  int64_t* ends;                   // Of each expert's rows.
  int32_t* rows;                   // For each slot.
  const float* weights = nullptr;  // For each slot. Without them, the next two are not written.
  int32_t* row_tokens;
  float* row_weights;

  HOST_DEVICE int64_t Id(int64_t slot) const {
    return id_dtype == Dtype::kInt32 ? static_cast<const int32_t*>(ids)[slot]
                                     : static_cast<const int64_t*>(ids)[slot];
  }
  HOST_DEVICE bool Exists(int64_t id) const { return id >= 0 && id < experts; }
  HOST_DEVICE int ExpertAt(int64_t slot) const { return Exists(Id(slot)) ? Id(slot) : 0; }

  HOST_DEVICE void Place(int slot, int row) const {
    rows[slot] = row;
    if (!weights) return;
    row_tokens[row] = slot / top_k, row_weights[row] = Exists(Id(slot)) ? weights[slot] : NAN;
  }
};

inline SortSlots SortOf(const MoeDispatch& job, const int* choices) {
  return {job.slots(), job.experts, job.top_k, Dtype::kInt32, choices, job.prefix_sum, job.rows};
}

// out[token] = the sum over j of weights[token, j] * sorted[rows[token, j]]. Null weights are ones.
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

inline const KernelName kRouteKernel{"route"}, kSortKernel{"sort by expert"},
    kCombineKernel{"combine"};

inline Choice Choose(const MoeDispatch& job, const Gpu&) { return {kRouteKernel, 4 * job.slots()}; }
inline Choice Choose(const SortSlots&, const Gpu&) { return {kSortKernel}; }
inline Choice Choose(const MoeCombine&, const Gpu&) { return {kCombineKernel}; }

void RunOnCpu(const MoeDispatch& job);
void RunOnCpu(const SortSlots& job);
void RunOnCpu(const MoeCombine& job);

Status Launch(const MoeDispatch& job, const Queue& queue);
Status Launch(const SortSlots& job, const Queue& queue);
Status Launch(const MoeCombine& job, const Queue& queue);

}  // namespace paddle_ext::moe
