// The end of stream-K (plan.h): out = epilogue(the sum of a split tile's partial sums).
//
// The partial sums lie as the accumulators did (store.cuh), and those of one tile are adjacent. A
// warp adds them up in order for one fragment and eight tokens, and then stores as a mainloop
// would. The kernel starts early, behind the mainloop that it finishes, and lets the next one start
// too.
#pragma once

#include "common/launch.cuh"
#include "quantized_gemm/store.cuh"

namespace paddle_ext::quantized_gemm {

inline constexpr int kReduceWarps = 4;

template <typename Tile, typename Epilogue>
__global__ void __launch_bounds__(kReduceWarps* kWarp, 8)
    ReduceSplits(Problem problem, Epilogue epilogue, Plan plan, int tokens,
                 const float4* partials) {
  constexpr int kInFlight = 9;
  LetNextKernelStart();
  const unsigned warp = blockIdx.x * kReduceWarps + threadIdx.x / kWarp, octets = tokens / 8;
  const unsigned fragment = warp % kTileFragments, octet = warp / kTileFragments % octets;
  const unsigned split = warp / kTileFragments / octets;
  const unsigned first = plan.ShareOf(split * plan.steps);
  const unsigned count = plan.ShareOf((split + 1) * plan.steps - 1) + 1 - first;
  WorkTile work = Dense::WholeTile(problem, plan, tokens, plan.whole_tiles() + split);
  const int first_row = 16 * fragment;
  work.token += 8 * octet;
  partials += PartialIndex(first + split, tokens, fragment, octet);
  WaitForPreviousKernel();
  // A tile that lies within one share has been stored already.
  if (count == 1 || work.token >= work.end_token) return;

  float acc[4] = {};
  for (unsigned part = 0; part < count; part += kInFlight) {
    float4 parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (part + i < count && Tile::IsInside(problem, work, first_row)) {
        parts[i] = partials[(part + i) * (tokens * kTileWidth / 4)];
      }
    }
#pragma unroll
    for (const float4& sums : parts) {
      acc[0] += sums.x, acc[1] += sums.y, acc[2] += sums.z, acc[3] += sums.w;
    }
  }
  StoreResults<Tile>(acc, problem, epilogue, work, first_row);
}

template <typename Epilogue>
Status LaunchReduceSplits(const Problem& problem, const Epilogue& epilogue, const Plan& plan,
                          const Queue& queue) {
  const int tokens = plan.shape().tokens, warps = plan.split_tiles * kTileFragments * tokens / 8;
  const Grid grid{warps / kReduceWarps, kReduceWarps * kWarp, 0, 1, Start::kEarly};
  return DispatchHalf(problem.dtype, [&](auto type) {
    using EightTokens = OutputTile<decltype(type), Epilogue::kSums, 8, kTileWidth>;
    return LaunchKernel(ReduceSplits<EightTokens, Epilogue>, grid, queue, problem, epilogue, plan,
                        tokens, static_cast<const float4*>(queue.workspace));
  });
}

}  // namespace paddle_ext::quantized_gemm
