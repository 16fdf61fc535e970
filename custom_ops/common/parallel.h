// Threads for the CPU kernels, from the OpenMP runtime that Paddle itself uses.
#pragma once

#include <functional>

#include "common/base.h"

namespace paddle_ext {

// PADDLE_EXT_NUM_THREADS. Without that, OMP_NUM_THREADS or else the cores of the affinity mask, but
// no more than the container's CPU quota.
int ThreadCount();

// Uses `setting` in place of OMP_NUM_THREADS, which Paddle's Python package overwrites. An empty
// one stands for an unset variable.
void OverrideOmpNumThreads(const char* setting);

// Runs `body(begin, end)` over disjoint ranges that cover [0, count). `cost` is roughly the number
// of elements that one index touches: small jobs stay on the calling thread.
void ParallelFor(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body);

template <typename Body>
void ParallelForEach(int64_t count, int64_t cost, const Body& body) {
  ParallelFor(count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

}  // namespace paddle_ext
