// Switches for tests. Each holds for the whole process, and is off at zero.
#pragma once

#include <atomic>

namespace paddle_ext::testing {

// Plan every launch as for an older architecture.
extern std::atomic<int> arch_limit;

// Plan as for a GPU of this many SMs, on which small problems get the kernels of large ones.
extern std::atomic<int> sm_limit;

// Plan and launch as for a GPU that gives a block at most this much shared memory.
extern std::atomic<int> shared_limit;

// Fill new outputs and workspaces with 0xFF bytes, which are NaN in every float type.
extern std::atomic<bool> poison;

// Fill only what cuBLAS is about to write in that way. It writes with TMA, which initcheck does not
// see.
extern std::atomic<bool> poison_gemms;

}  // namespace paddle_ext::testing
