// The experts' two layers (moe.h), as a format of the fused kernels (fused/tile.cuh).
//
// A first kernel reads the token counts and lists the tiles, so the host never waits for them.
//
// In the load-time layout, 128 bytes hold one group of 8 columns, and these run along k first. The
// row shuffle makes a lane's four bytes exactly its share of four fragments, so no lane needs
// another's. A fragment's upper 8 rows come from the first half of the columns and its lower 8 from
// the second: a lane then holds a gate and its partner, and applies SwiGLU as it stores.
#include "fused/launch.cuh"
#include "moe/moe.h"
#include "wintx/int2_pairs.cuh"

namespace paddle_ext {
namespace {

using namespace int2_format;

constexpr int kListThreads = 256;

// Block 0 lists the tiles, and all clear the rows of no expert. Bad counts give no tile, and NaN.
__global__ void __launch_bounds__(kListThreads)
    ListTiles(ExpertRows owners, int tokens, int* tile_count, ExpertTile* tiles, uint4* out,
              int row_vectors) {
  bool valid = true;
  for (int e = threadIdx.x; e < owners.experts; e += kListThreads) valid &= owners.IsValid(e);
  valid = __syncthreads_and(valid);

  if (blockIdx.x == 0 && threadIdx.x < kWarp) {
    int listed = 0;
    for (int first = 0; first < owners.experts && valid; first += kWarp) {
      const int e = first + threadIdx.x, size = e < owners.experts ? owners.Size(e) : 0;
      const int own = (size + tokens - 1) / tokens, end = listed + WarpInclusiveSum(own);
      for (int i = 0; i < own; ++i) {
        const int start = owners.First(e);
        tiles[end - own + i] = {start + i * tokens, start + size, e};
      }
      listed = __shfl_sync(~0u, end, kWarp - 1);
    }
    if (threadIdx.x == 0) *tile_count = listed;
  }

  const uint32_t fill = valid ? 0 : ~0u;
  const int64_t warp = (blockIdx.x * kListThreads + threadIdx.x) / kWarp;
  for (int64_t row = warp; row < owners.rows; row += gridDim.x * kListThreads / kWarp) {
    if (valid && owners.IsOwned(row)) continue;
    for (int i = threadIdx.x % kWarp; i < row_vectors; i += kWarp) {
      out[row * row_vectors + i] = {fill, fill, fill, fill};
    }
  }
}

struct ExpertGemm : WintxGemm {
  bool gated;  // Then `out` is half as wide.
  const int* tile_count;
  const ExpertTile* tiles;
};

template <typename Tile>
class Experts : public Tile {
 public:
  using T = typename Tile::T;
  using Gemm = ExpertGemm;
  struct Packed {
    Box<128, kTileColumns / 16, Tile::kGroups> bytes[2];
    Box<kTileColumns / 2> local[2];
  };

  static DEVICE int Parts(const Gemm& gemm, const ProductPlan& plan) {
    return *gemm.tile_count * plan.tiles_across;
  }

  // A part's `column` counts within a half.
  static DEVICE Part PartAt(const Gemm& gemm, const ProductPlan& plan, unsigned index) {
    const ExpertTile tile = gemm.tiles[index / plan.tiles_across];
    const int column = index % plan.tiles_across * (kTileColumns / 2);
    return {tile.token, tile.end_token, column, 0, 0, plan.steps, tile.expert};
  }

  template <typename Copy>
  static HOST_DEVICE void ForEachBox(const Gemm& gemm, const Part& part, int step, Packed& packed,
                                     Copy copy) {
    const WintxWeight& weight = gemm.weight;
    const int group = step * Tile::kGroups, width = gemm.width;
    const View bytes{weight.zipped,       128,           weight.batch * width / 8,
                     128 * weight.groups, weight.groups, 128};
    const int pairs = weight.nibble_stride / 2;
    const View local{weight.local_scale, width, weight.batch * pairs};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int n = half * (width / 2) + part.column;
      copy(packed.bytes[half], bytes, Corner{0, part.expert * (width / 8) + n / 8, group});
      copy(packed.local[half], local, Corner{n, part.expert * pairs + group / 2});
    }
  }

  DEVICE void Start(const Gemm& gemm, const Part& part, unsigned column) {
    column_ = column / 2;
    supers_ = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t own =
          ColumnOf(gemm, part, half, Min(part.column + column_, gemm.width / 2 - 8));
      books_[half] = {gemm.weight.code_scale[own], gemm.weight.code_zp[own]};
      supers_ |= uint32_t{static_cast<const T*>(gemm.weight.super_scale)[own].bits} << 16 * half;
    }
  }

  DEVICE void Load(const Gemm& gemm, const Part&, int step, const Packed& packed, int chunk) {
    const unsigned group = step * Tile::kGroups + chunk;
    const unsigned row = chunk * kTileColumns / 16 + column_ / 8, own = column_ + Lane::row();
    if (chunk == 0) {
      locals_ = packed.local[0].template Read<uint8_t>(own) |
                packed.local[1].template Read<uint8_t>(own) << 16;
    }
    const bool inside = chunk == 0 || group < static_cast<unsigned>(gemm.weight.groups);
    steps_ = Steps<T>::Of(inside ? locals_ >> (group % 2 ? 0 : 4) : 0, supers_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bytes_[half] = packed.bytes[half].template Read<uint32_t>(Lane::index(), row);
    }
  }

  DEVICE void Decode(int slice, uint32_t (&a)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t rows = books_[half].RowsOf(bytes_[half], slice);
      a[half] = steps_.Spread(half).Times(rows >> 6);
      a[half + 2] = steps_.Spread(half).Times(rows);
    }
  }

  static DEVICE void Store(const typename Tile::Accumulators& acc, const Gemm& gemm,
                           const Part& part, int column, float*) {
    const int width = gemm.width / 2;
    column = part.column + column / 2;
    if (column >= width) return;
    if (!gemm.gated)
      return Tile::StoreResults(gemm, part, column, width, [&](int i) { return acc[i]; });

    float bias[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (gemm.bias)
        bias[half] = Widen(static_cast<const T*>(gemm.bias)[ColumnOf(gemm, part, half, column)]);
    }
    const auto swiglu = [&](int i) {
      const uint32_t h = NarrowPair<T>(acc[i] + bias[0], acc[i + 2] + bias[1]);
      const float gate = WidenFromPair<T>(h, 0);
      return __fdividef(gate, 1 + __expf(-gate)) * WidenFromPair<T>(h, 1);
    };
    const int token = part.token + Lane::row();
    T* out = static_cast<T*>(gemm.out) + int64_t{token} * width + column + 2 * Lane::pair();
#pragma unroll
    for (int ahead = 0; ahead < Tile::kTokens; ahead += 8) {
      const uint32_t pair =
          TransposeMatrix(NarrowPair<T>(swiglu(ahead / 2), swiglu(ahead / 2 + 1)));
      if (token + ahead < part.end_token)
        *reinterpret_cast<uint32_t*>(out + int64_t{ahead} * width) = pair;
    }
  }

 private:
  // This lane's place in a tensor [experts, width], for the 8 columns from `first` on in a half.
  static DEVICE int64_t ColumnOf(const Gemm& gemm, const Part& part, int half, int first) {
    return part.expert * gemm.width + half * (gemm.width / 2) + first + Lane::row();
  }

  unsigned column_;
  Codebook books_[2];
  uint32_t bytes_[2];
  uint32_t supers_, locals_;  // With a half for each half of the columns, as in steps_.
  Steps<T> steps_;
};

}  // namespace

Status Launch(const ExpertFfn& ffn, const Queue& queue) {
  Arena arena(queue.workspace);
  const ExpertPlan plan = Plan(ffn, queue.gpu, arena);
  const int64_t rows = ffn.owners.rows;
  const Grid grid{Min(CeilDiv(rows, kListThreads / kWarp), 4 * queue.gpu.sm_count), kListThreads};
  RETURN_IF_ERROR(LaunchKernel(ListTiles, grid, queue, ffn.owners, plan.down.shape().tokens,
                               plan.tile_count, plan.tiles, static_cast<uint4*>(ffn.out),
                               static_cast<int>(ffn.hidden() / 8)));

  const auto layer = [&](const WintxWeight& weight, const void* in, const void* bias, void* out) {
    const bool gated = &weight == &ffn.up_gate;
    const Product product{weight.dtype,   false, rows, weight.groups * kWintxGroup,
                          weight.columns, in,    bias, out};
    return LaunchFused<Experts, false>(
        ExpertGemm{{product, weight}, gated, plan.tile_count, plan.tiles},
        gated ? plan.up_gate : plan.down, queue);
  };
  RETURN_IF_ERROR(layer(ffn.up_gate, ffn.x, ffn.bias, plan.activations));
  return layer(ffn.down, plan.activations, nullptr, ffn.out);
}

}  // namespace paddle_ext
