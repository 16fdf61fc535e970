#include "common/parallel.h"

#include <omp.h>

#include <cstdlib>
#include <exception>

namespace paddle_ext {

int ThreadCount() {
  static const int count = [] {
    const char* setting = std::getenv("PADDLE_EXT_NUM_THREADS");
    const int asked = setting ? std::atoi(setting) : 0;
    return asked > 0 ? asked : omp_get_num_procs();
  }();
  return count;
}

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
