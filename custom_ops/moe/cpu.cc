// The mixture of experts on the CPU: one expert after another, each on all the threads.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "common/numbers.h"
#include "common/parallel.h"
#include "moe/moe.h"
#include "wintx/decode.h"

namespace paddle_ext {
namespace {

// Writes whole columns of an expert as [n, k], with the rows in their true order.
template <typename T>
void Decode(const WintxWeight& weight, int64_t expert, const Panel& panel, float* out) {
  using namespace int2_format;
  for (int64_t n = panel.first_n; n < panel.first_n + panel.n; ++n) {
    const int64_t column = expert * weight.columns + n;
    const float super = Widen(static_cast<const T*>(weight.super_scale)[column]);
    for (int64_t group = 0; group < weight.groups; ++group, out += kWintxGroup) {
      const uint8_t* bytes = static_cast<const uint8_t*>(weight.zipped) +
                             ((column / 8 * weight.groups + group) * 8 + column % 8) * 16;
      const int64_t nibble = expert * weight.nibble_stride + group;
      const float step =
          LocalScale(weight.local_scale[nibble / 2 * weight.columns + n], nibble) * super;
      uint32_t codes[16];
      for (int p = 0; p < 16; ++p)
        codes[p] = Code(bytes[p], weight.code_scale[column], weight.code_zp[column]);
      for (int row = 0; row < 4; ++row) {
        float values[16];
        for (int p = 0; p < 16; ++p) values[p] = Widen(Narrow<T>(Level(codes[p], row) * step));
        for (int p = 0; p < 16; ++p)
          out[p % 4 * 16 + row / 2 * 8 + p / 4 * 2 + row % 2] = values[p];
      }
    }
  }
}

template <typename T>
void RunExpert(const ExpertFfn& ffn, int64_t expert) {
  const int64_t rows = ffn.owners.Size(expert), inner = ffn.inner();
  const int64_t offset = ffn.owners.First(expert) * ffn.hidden();
  const auto layer = [&](const WintxWeight& weight, const T* in, const T* bias, T* out) {
    MultiplyOnCpu(
        {weight.dtype, false, rows, weight.groups * kWintxGroup, weight.columns, in, bias, out},
        [&](const Panel& panel, float* decoded) {
          Decode<T>(weight, expert, panel, decoded);
          return Operand{decoded, panel.k, true};
        });
  };
  std::vector<T> h(rows * 2 * inner), a(rows * inner);
  const T* bias = ffn.bias ? static_cast<const T*>(ffn.bias) + expert * 2 * inner : nullptr;
  layer(ffn.up_gate, static_cast<const T*>(ffn.x) + offset, bias, h.data());
  ParallelForEach(rows, 8 * inner, [&](int64_t row) {
    for (int64_t i = 0; i < inner; ++i) {
      const float gate = Widen(h[2 * row * inner + i]), up = Widen(h[(2 * row + 1) * inner + i]);
      a[row * inner + i] = Narrow<T>(gate / (1 + std::exp(-gate)) * up);
    }
  });
  layer(ffn.down, a.data(), nullptr, static_cast<T*>(ffn.out) + offset);
}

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

void RunOnCpu(const ExpertFfn& ffn) {
  memset(ffn.out, 0, ffn.owners.rows * ffn.hidden() * SizeOf(ffn.down.dtype));
  for (int64_t expert = 0; expert < ffn.owners.experts; ++expert) {
    if (ffn.owners.Size(expert) == 0) continue;
    DispatchHalf(ffn.down.dtype, [&](auto type) { RunExpert<decltype(type)>(ffn, expert); });
  }
}

void RunOnCpu(const MoeDispatch& job) {
  std::vector<int> choices(job.slots());
  ParallelForEach(job.tokens, 32 * job.experts,
                  [&](int64_t token) { ChooseExperts(job, token, &choices[token * job.top_k]); });
  std::vector<int64_t> next(job.experts + 1);
  for (const int expert : choices) ++next[expert + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy(next.begin() + 1, next.end(), job.prefix_sum);
  for (int64_t slot = 0; slot < job.slots(); ++slot) job.rows[slot] = next[choices[slot]]++;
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
        for (int64_t i = 0; i < job.width; ++i) sums[i] += job.weights[slot] * Widen(values[i]);
      }
      std::transform(sums.begin(), sums.end(), static_cast<T*>(job.out) + token * job.width,
                     Narrow<T>);
    });
  });
}

}  // namespace paddle_ext
