// The routing of a mixture of experts (routing.h) on the CPU.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "common/numbers.h"
#include "common/parallel.h"
#include "moe/routing.h"

namespace paddle_ext::moe {
namespace {

void ChooseExperts(const MoeDispatch& job, int64_t token, int* choices) {
  const float* logits = job.logits + token * job.experts;
  float top = -INFINITY, total = 0, chosen = 0;
  for (int e = 0; e < job.experts; ++e) top = std::fmax(top, logits[e]);
  for (int e = 0; e < job.experts; ++e) total += std::exp(logits[e] - top);
  const auto probability = [&](int e) { return std::exp(logits[e] - top) / total; };

  std::vector<uint64_t> keys(job.experts);
  for (int e = 0; e < job.experts; ++e) {
    keys[e] = RoutingKey(job.bias ? probability(e) + job.bias[e] : logits[e], e);
  }
  std::partial_sort(keys.begin(), keys.begin() + job.top_k, keys.end(), std::greater());
  for (int j = 0; j < job.top_k; ++j) chosen += probability(choices[j] = ExpertOf(keys[j]));
  for (int j = 0; j < job.top_k; ++j) {
    job.weights[token * job.top_k + j] = probability(choices[j]) / (job.normalize ? chosen : 1);
  }
}

}  // namespace

void RunOnCpu(const SortSlots& job) {
  std::vector<int64_t> next(job.experts + 1);
  for (int64_t slot = 0; slot < job.slots; ++slot) ++next[job.ExpertAt(slot) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy(next.begin() + 1, next.end(), job.ends);
  for (int64_t slot = 0; slot < job.slots; ++slot) job.Place(slot, next[job.ExpertAt(slot)]++);
}

void RunOnCpu(const MoeDispatch& job) {
  std::vector<int> choices(job.slots());
  ParallelForEach(job.tokens, 32 * job.experts,
                  [&](int64_t token) { ChooseExperts(job, token, &choices[token * job.top_k]); });
  RunOnCpu(SortOf(job, choices.data()));
  ParallelForEach(job.slots(), job.width, [&](int64_t slot) {
    memcpy(Advance(job.sorted, job.rows[slot] * job.width, job.dtype),
           Advance(job.x, slot / job.top_k * job.width, job.dtype), job.width * SizeOf(job.dtype));
  });
}

void RunOnCpu(const MoeCombine& job) {
  DispatchHalf(job.dtype, [&](auto type) {
    using T = decltype(type);
    ParallelForEach(job.tokens, job.top_k * job.width, [&](int64_t token) {
      std::vector<float> sums(job.width);
      for (int64_t slot = token * job.top_k; slot < (token + 1) * job.top_k; ++slot) {
        const T* values = static_cast<const T*>(job.sorted) + job.rows[slot] * job.width;
        const float weight = job.weights ? job.weights[slot] : 1;
        for (int64_t i = 0; i < job.width; ++i) sums[i] += weight * Widen(values[i]);
      }
      std::transform(sums.begin(), sums.end(), static_cast<T*>(job.out) + token * job.width,
                     Narrow<T>);
    });
  });
}

}  // namespace paddle_ext::moe
