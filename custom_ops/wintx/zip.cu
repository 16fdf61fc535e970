// winx_zip on the GPU: a kernel for each pass of zip.h, with a thread for each group or column.
#include "common/launch.cuh"
#include "wintx/zip.h"

namespace paddle_ext::wintx {
namespace {

constexpr int kThreads = 128;

// Left to itself, the compiler takes so many registers that an SM holds too few warps.
template <typename Pass>
__global__ void __launch_bounds__(kThreads, 4)
    RunPass(int64_t count, const __grid_constant__ Pass pass) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) pass(index);
}

}  // namespace

Status Launch(const WinxZip& zip, const Queue& queue) {
  return Zip(zip, queue.workspace, [&](int64_t count, int64_t, auto pass) {
    return LaunchKernel(RunPass<decltype(pass)>, {CeilDiv(count, kThreads), kThreads}, queue, count,
                        pass);
  });
}

}  // namespace paddle_ext::wintx
