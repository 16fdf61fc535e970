// The grouped scheduler's list of tiles (schedulers.h): ceil(size / tokens) entries for each group.
//
// Every block checks the counts. The first warp of block 0 then writes the list, 32 groups at a
// time, and each warp of the grid clears its share of the rows that belong to no group.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "quantized_gemm/schedulers.h"

namespace paddle_ext::quantized_gemm {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    ListTiles(Grouped scheduler, int tokens, uint4* out, int row_vectors) {
  const TokenGroups& groups = scheduler.groups;
  bool valid = true;
  for (int g = threadIdx.x; g < groups.groups; g += kThreads) valid &= groups.IsValid(g);
  valid = __syncthreads_and(valid);

  if (blockIdx.x == 0 && threadIdx.x < kWarp) {
    int listed = 0;
    for (int first = 0; first < groups.groups && valid; first += kWarp) {
      const int g = first + threadIdx.x, size = g < groups.groups ? groups.Size(g) : 0;
      const int own = (size + tokens - 1) / tokens, end = listed + WarpInclusiveSum(own);
      for (int i = 0; i < own; ++i) {
        const int start = groups.First(g);
        scheduler.tiles[end - own + i] = {g, start + i * tokens, start + size};
      }
      listed = __shfl_sync(~0u, end, kWarp - 1);
    }
    if (threadIdx.x == 0) *scheduler.tile_count = listed;
  }

  const uint32_t fill = valid ? 0 : ~0u;
  const int64_t warp = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  for (int64_t row = warp; row < groups.tokens; row += gridDim.x * kThreads / kWarp) {
    if (valid && groups.IsOwned(row)) continue;
    for (int i = threadIdx.x % kWarp; i < row_vectors; i += kWarp) {
      out[row * row_vectors + i] = {fill, fill, fill, fill};
    }
  }
}

}  // namespace

Status LaunchTileList(const Grouped& scheduler, const Plan& plan, void* out, int64_t width,
                      const Queue& queue) {
  const int64_t blocks = CeilDiv(scheduler.groups.tokens, kThreads / kWarp);
  return LaunchKernel(ListTiles, {Min(blocks, 4 * queue.gpu.sm_count), kThreads}, queue, scheduler,
                      plan.shape().tokens, static_cast<uint4*>(out), static_cast<int>(width / 8));
}

}  // namespace paddle_ext::quantized_gemm
