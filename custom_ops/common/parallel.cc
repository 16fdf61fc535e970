#include "common/parallel.h"

#include <omp.h>

#include <atomic>
#include <cstdlib>
#include <exception>

#include "common/cpu_quota.h"

namespace paddle_ext {
namespace {

std::atomic<int> thread_count{0};  // Zero until it is first needed.

// The first number of a list such as "4,2", if that is positive.
std::optional<int> ParseCount(const char* setting) {
  const int64_t count = setting ? std::strtoll(setting, nullptr, 10) : 0;
  return count > 0 && count <= INT32_MAX ? std::optional<int>(count) : std::nullopt;
}

int ChooseThreadCount(const char* omp_num_threads) {
  if (const auto own = ParseCount(std::getenv("PADDLE_EXT_NUM_THREADS"))) return *own;
  const int wanted = ParseCount(omp_num_threads).value_or(omp_get_num_procs());
  return Min(wanted, CpuQuota().value_or(wanted));
}

}  // namespace

int ThreadCount() {
  if (thread_count == 0) thread_count = ChooseThreadCount(std::getenv("OMP_NUM_THREADS"));
  return thread_count;
}

void OverrideOmpNumThreads(const char* setting) { thread_count = ChooseThreadCount(setting); }

void ParallelFor(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kCostOfAThread = 1 << 15;
  const int64_t worthwhile = count / CeilDiv(kCostOfAThread, Max(cost, 1));
  if (worthwhile < 2 || ThreadCount() == 1 || omp_in_parallel()) return body(0, count);

  const int threads = Min(worthwhile, ThreadCount());
  std::exception_ptr failure;  // An exception that left the parallel region would end the process.
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    try {
      body(count * thread / threads, count * (thread + 1) / threads);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace paddle_ext
