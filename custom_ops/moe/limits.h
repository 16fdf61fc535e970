// What the experts' GPU kernels can count.
#pragma once

#include "common/groups.h"
#include "op/checks.h"

namespace paddle_ext::moe {

// They count rows, tiles and the rows of the packed weights in 32 bits. `side` is the larger of H
// and 2 * I.
inline void CheckGpuLimits(const Arg& x, const Arg& weight, const TokenGroups& groups,
                           int64_t side) {
  constexpr int64_t kMaxSide = 1 << 24, kMaxArea = kMaxSide << 9;
  const int64_t rows = groups.tokens;
  if (Max(side, rows) <= kMaxSide && (rows + 16 * groups.groups) * side <= kMaxArea) return;
  Refuse(x.name, " has shape ", x.shape, " and ", weight.name, " ", weight.shape,
         "; on a GPU, rows, H and 2 * I must each be at most ",
         "2^24, and (rows + 16 * E) * max(H, 2 * I) at most 2^33");
}

}  // namespace paddle_ext::moe
