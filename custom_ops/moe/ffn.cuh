// The experts (ffn.h) on a GPU: one kernel that lists the tiles, and then the two GEMMs.
#pragma once

#include "moe/ffn.h"
#include "quantized_gemm/launch.cuh"

namespace paddle_ext::moe {

template <typename Format>
Status Launch(const ExpertFfn<Format>& ffn, const Queue& queue) {
  Arena arena(queue.workspace);
  const auto [plan, scheduler, activations] = FfnWorkspace(ffn, queue.gpu, arena);
  RETURN_IF_ERROR(LaunchTileList(scheduler, plan, ffn.out, ffn.hidden(), queue));
  RETURN_IF_ERROR(Launch(ffn.UpGate(scheduler, activations), queue));
  return Launch(ffn.Down(scheduler, activations), queue);
}

}  // namespace paddle_ext::moe
