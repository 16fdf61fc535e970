// The routing of a mixture of experts: the dispatch of tokens, and the combination of the results.
#pragma once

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

inline const KernelName kRouteKernel{"route"}, kCombineKernel{"combine"};

inline Choice Choose(const MoeDispatch& job, const Gpu&) { return {kRouteKernel, 4 * job.slots()}; }
inline Choice Choose(const MoeCombine&, const Gpu&) { return {kCombineKernel}; }

void RunOnCpu(const MoeDispatch& job);
void RunOnCpu(const MoeCombine& job);

Status Launch(const MoeDispatch& job, const Queue& queue);
Status Launch(const MoeCombine& job, const Queue& queue);

}  // namespace paddle_ext::moe
