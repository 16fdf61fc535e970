// The kernels of loss.h on the CPU. Every label is in range.
#include <algorithm>
#include <numeric>
#include <vector>

#include "loss/loss.h"

namespace paddle_ext::loss {
namespace {

template <typename T>
void RunLine(const SoftmaxLoss& job, int64_t line, std::vector<Acc<T>>& powers) {
  using A = Acc<T>;
  T* logits = job.logits.At<T>(line, 0);
  const int64_t row = job.rows[line], label = job.labels[row];
  A peak = -INFINITY;
  for (int64_t i = 0; i < job.classes; ++i) peak = std::max(peak, Widen(logits[i]));
  for (int64_t i = 0; i < job.classes; ++i) powers[i] = std::exp(Widen(logits[i]) - peak);
  const double sum = std::accumulate(powers.begin(), powers.end(), 0.0);
  if (job.losses) static_cast<A*>(job.losses)[row] = std::log(sum) + (peak - Widen(logits[label]));
  if (!job.writes_grad) return;
  const A weight = job.weights.Of<A>(row), factor = weight / sum;
  for (int64_t i = 0; i < job.classes; ++i) logits[i] = Narrow<T>(powers[i] * factor);
  logits[label] = Narrow<T>((powers[label] / sum - 1) * weight);
  std::fill(logits + job.classes, logits + job.logits.stride, T{});
}

}  // namespace

void RunOnCpu(const ListRows& job) {
  int64_t* end = job.rows;
  for (int64_t row = 0; row < job.labels.size; ++row) {
    if (!job.labels.IsIgnored(row)) *end++ = row;
  }
  *job.count = end - job.rows;
  std::fill(end, job.rows + job.labels.size, -1);
}

void RunOnCpu(const SoftmaxLoss& job) {
  DispatchFloat(job.dtype, [&](auto type) {
    ParallelFor(job.lines, 8 * job.classes, [&](int64_t begin, int64_t end) {
      std::vector<Acc<decltype(type)>> powers(job.classes);
      for (int64_t line = begin; line < end; ++line) RunLine<decltype(type)>(job, line, powers);
    });
  });
}

void RunOnCpu(const SumLosses& job) {
  DispatchWide(job.dtype, [&](auto type) {
    const auto* losses = static_cast<const decltype(type)*>(job.losses);
    const double sum = std::accumulate(losses, losses + job.size, 0.0);
    *static_cast<decltype(type)*>(job.out) = sum / (job.count ? Max(*job.count, 1) : 1);
  });
}

}  // namespace paddle_ext::loss
