// Corrected TF32 (engines.cuh) with Hopper's wgmma, which reads B from shared memory.
//
// One warpgroup splits each step of B into rows of 128 bytes, one for each column:
//
//     | 16 words of high(b), in TF32 | 16 words of (b, low(b)), in bf16 |
//
// Word w of 16-byte chunk c holds k = 4w + c, which lets a lane read A in 16 bytes. Columns 4s to
// 4s + 3 go to rows a quarter of the tile apart, which avoids bank conflicts, and brings their
// results back to one lane.
//
// Two more warpgroups multiply. Each warp splits its 16 rows of A in registers, into high(a) and
// (low(a), a). Two TF32 wgmmas take the first half of B's rows, and two bf16 ones the second. Their
// sums join the totals, by fp32 additions, every few steps.
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "rank_attention/tile_gemm.cuh"

namespace paddle_ext::rank_attention {

template <int kColumns>
class WgmmaEngine {
 public:
  static constexpr int kRows = 128, kWarpRows = 16, kWarps = kRows / kWarpRows;

  using StageOfB = Stage<float, kColumns, false>;

  struct alignas(1024) SplitB {
    uint8_t rows[kColumns * 128];
  };

  // Where a warp turns its results around. The padding avoids bank conflicts.
  struct alignas(16) Patch {
    float rows[kWarpRows][kWarp + 4];
  };

  // A thread splits one chunk of four adjacent columns. Where that leaves the warps unequal shares,
  // `turn` rotates them.
  static DEVICE void Split(const StageOfB& b, SplitB& split, unsigned turn) {
#pragma unroll 1
    for (unsigned index = (threadIdx.x + turn * kColumns) % kWarpgroup; index < kColumns;
         index += kWarpgroup) {
      const unsigned square = index % kSquares, chunk = index / kSquares;
      const float* from = b.values + chunk * kColumns + 4 * square;
      Vector<float, 4> runs[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) runs[w] = Vector<float, 4>::Load(from + StageOfB::Offset(4 * w));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Integers<uint32_t, 4> high, pairs;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          high.at[w] = RoundToTf32(runs[w][j]);
          pairs.at[w] = NarrowPair<BFloat16>(runs[w][j], Low(runs[w][j]));
        }
        uint8_t* quarter = split.rows + j * kSquares * 128;
        *reinterpret_cast<decltype(high)*>(quarter + Swizzled(square, chunk)) = high;
        *reinterpret_cast<decltype(high)*>(quarter + (Swizzled(square, chunk) ^ 64)) = pairs;
      }
    }
    FenceBeforeTma();
  }

  // A step is Load, Start and Finish. The next one may Load before this one's Finish.
  template <typename A>
  DEVICE void Load(const A& a) {
    const float* from = &a.At(TileRow(threadIdx.x % kWarp / 4), threadIdx.x % 4 * 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* run = from + (A::kIsDepthLast ? A::Offset(4 * half) : 4 * half);
      a_[half] = A::kIsDepthLast ? Vector<float, 4>::Load(run)
                                 : Vector<float, 4>::From([&](int k) { return run[A::Offset(k)]; });
    }
  }

  DEVICE void Start(const SplitB& b) {
    uint32_t high[2][4], pairs[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = a_[i % 2][i / 2];
      high[i / 4][i % 4] = RoundToTf32(value);
      pairs[i / 4][i % 4] = NarrowPair<BFloat16>(Low(value), value);
    }
    const uint64_t rows = SwizzledDescriptor(SharedAddress(b.rows));
    Pin(sums_);
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      WgmmaTf32(sums_, high[i], rows + 2 * i, i > 0 || steps_ > 0);
      Wgmma<BFloat16>(sums_, pairs[i], rows + 4 + 2 * i);
    }
    WgmmaCommit();
  }

  DEVICE void Finish() {
    WgmmaWait<0>();
    Pin(sums_);
    if (++steps_ == kStepsPerSum) AddToTotals();
  }

  // Writes tile row r to the target's rows[r], 128 adjacent bytes at a time, however they are
  // aligned. Returns whether any of the warp's results is NaN.
  DEVICE bool Store(const Target<float>& target, const int* rows, Patch& patch) {
    if (steps_ > 0) AddToTotals();
    const int lane = threadIdx.x % kWarp;
    float* to[kWarpRows];
    int left[kWarpRows];
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      to[r] = target.RowAt(rows[TileRow(r)]) + lane;
      left[r] = rows[TileRow(r)] < 0 ? 0 : target.columns_left() - lane;
    }
    bool has_nan = false;
#pragma unroll
    for (int first = 0; first < kColumns; first += kWarp) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* run = totals_ + first / 8 + i;
        reinterpret_cast<float4*>(patch.rows[i / 2 * 8 + lane / 4])[lane % 4 * 2 + i % 2] = {
            run[0], run[kSquares / 2], run[kSquares], run[3 * kSquares / 2]};
      }
      __syncwarp();
      float values[kWarpRows];
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) has_nan |= isnan(values[r] = patch.rows[r][lane]);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) StoreIf(first < left[r], to[r] + first, values[r]);
    }
    return __any_sync(~0u, has_nan);
  }

  // The tile's row for one of this warp's. In this order, an MN-major A has no bank conflicts.
  static DEVICE int TileRow(unsigned r) {
    const unsigned warp = threadIdx.x / kWarp % kWarps;
    return warp / 2 * 32 + r / 4 % 2 * 16 + warp % 2 * 8 + r / 8 * 4 + r % 4;
  }

 private:
  static constexpr int kSquares = kColumns / 4, kStepsPerSum = 8;

  static DEVICE float Low(float value) { return value - __uint_as_float(RoundToTf32(value)); }

  DEVICE void AddToTotals() {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) totals_[i] += sums_[i];
    steps_ = 0;
  }

  Vector<float, 4> a_[2];
  float sums_[kColumns / 2] = {}, totals_[kColumns / 2] = {};
  int steps_ = 0;
};

}  // namespace paddle_ext::rank_attention
