// What a backward needs to know of each int2 channel. There the channels are the depth, so each
// stage brings those of its own.
#pragma once

#include "quantized_gemm/tile.cuh"
#include "wintx/int2_pairs.cuh"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

using namespace quantized_gemm;
using namespace int2_format;

DEVICE uint32_t FromLane(uint32_t value, unsigned lane) { return __shfl_sync(~0u, value, lane); }

// A layout's boxes of codes and local scales, and the channels' constants.
template <typename Tile, typename Codes>
struct WithChannels : Codes {
  using T = typename Tile::T;

  Box<4 * Tile::kChannels> code_scale, code_zp;
  Box<2 * Tile::kChannels> super;

  template <typename Copy>
  HOST_DEVICE void ForEachBox(const WintxWeight& weight, const Origin& origin, Copy copy) {
    const auto copy_row = [&](auto& box, const void* data, int size) {
      copy(box, View{data, size * weight.columns, weight.batch},
           Corner{size * origin.channel, origin.matrix});
    };
    Codes::ForEachBox(weight, origin, copy);
    copy_row(code_scale, weight.code_scale, 4);
    copy_row(code_zp, weight.code_zp, 4);
    copy_row(super, weight.super_scale, 2);
  }

  // The steps of channels 2 * pair and the next, whose local scales are the two bytes `locals`.
  DEVICE Steps<T> StepsOf(unsigned pair, uint16_t locals, unsigned first_row) const {
    return Steps<T>::Of(__byte_perm(locals, 0, 0x4140) >> (first_row < kChunk ? 4 : 0),
                        super.template Read<uint32_t>(pair));
  }

  // The codes of a byte of each of those channels, in the two halves.
  DEVICE uint32_t CodesOf(unsigned pair, uint32_t first, uint32_t second) const {
    const float2 scale = code_scale.template Read<float2>(pair);
    const float2 zp = code_zp.template Read<float2>(pair);
    return __byte_perm(Codebook(scale.x, zp.x).CodeOf(first),
                       Codebook(scale.y, zp.y).CodeOf(second), 0x5410);
  }
};

// The steps for a lane's channels in one half of a slice, where lane l holds those of pair l.
template <typename T>
DEVICE Steps<T> StepsInSlice(const Steps<T>& own, int slice, int later) {
  const unsigned pair = 8 * slice + 4 * later + Lane::pair();
  return {FromLane(own.first, pair), FromLane(own.second, pair)};
}

}  // namespace paddle_ext::wintx
