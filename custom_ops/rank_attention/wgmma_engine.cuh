// Corrected TF32 (engines.cuh) with Hopper's wgmma, which reads B from shared memory.
//
// A block has two warpgroups. In each step the second fetches (tile_gemm.cuh) while the first
// splits B into rows of 128 bytes, one for each column:
//
//     | 16 words of high(b), in TF32 | 16 words of (b, low(b)), in bf16 |
//
// Each warp splits its 16 rows of A in registers, into high(a) and (low(a), a). Two TF32 wgmmas
// take the first half of the rows and two bf16 ones the second, while the next step is split. Their
// sums join the totals, by fp32 additions, every few steps.
//
// A thread splits a 4 x 4 square of B. Columns 4s to 4s + 3 go to rows a quarter of the tile apart,
// which avoids bank conflicts, and brings their results back to one lane.
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "rank_attention/tile_gemm.cuh"

namespace paddle_ext::rank_attention {

template <int kTileColumns>
class WgmmaEngine {
 public:
  using Element = float;
  static constexpr int kRows = 128, kColumns = kTileColumns, kBlocksPerSm = 1;

  struct alignas(1024) Scratch {
    uint8_t rows[2][kColumns * 128];
  };

  template <typename A, typename B>
  DEVICE void Step(const A& a, const B& b, Scratch& scratch) {
    // Word w of chunk c holds k = 4c + w, or else 4w + c, which lets a lane read A in 16 bytes.
    constexpr int kWordStride = B::kIsDepthLast ? 1 : 4, kChunkStride = 4 / kWordStride;
    MultiplyLast(scratch);
    if (threadIdx.x < kTileThreads) SplitColumns<kWordStride>(b, scratch.rows[steps_ % 2]);

    float values[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i / 4][i % 4] = a.At(Row(i / 4), i % 4 * kChunkStride + threadIdx.x % 4 * kWordStride);
    }
    WgmmaWait<0>();
    if (steps_++ % kStepsPerSum == 0 && steps_ > 1) AddToTotals();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = values[i % 2][i / 2];
      high_[i / 4][i % 4] = RoundToTf32(value);
      pairs_[i / 4][i % 4] = NarrowPair<BFloat16>(Low(value), value);
    }
  }

  DEVICE void Finish(Scratch& scratch) {
    MultiplyLast(scratch);
    WgmmaWait<0>();
    if (steps_ > 0) AddToTotals();
    steps_ = 0;
  }

  template <typename Body>
  DEVICE void ForEachRun(Body body) const {
    constexpr int kQuarter = kColumns / 8;
#pragma unroll
    for (int i = 0; i < kQuarter; ++i) {
      const float values[4] = {totals_[i], totals_[kQuarter + i], totals_[2 * kQuarter + i],
                               totals_[3 * kQuarter + i]};
      body(Row(i % 4 / 2), 4 * (i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2), values);
    }
  }

 private:
  static constexpr int kSquares = kColumns / 4, kStepsPerSum = 8;

  static DEVICE int Row(int half) {
    return threadIdx.x / kWarp * 16 + half * 8 + threadIdx.x % kWarp / 4;
  }
  static DEVICE float Low(float value) { return value - __uint_as_float(RoundToTf32(value)); }

  template <int kWordStride, typename B>
  static DEVICE void SplitColumns(const B& b, uint8_t* rows) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kTileThreads) {
      const unsigned index = first + threadIdx.x, square = index % kSquares,
                     chunk = index / kSquares;
      if (index >= kColumns) break;
      float values[4][4];
      b.LoadSquare(4 * square, chunk * 4 / kWordStride, values, kWordStride);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Integers<uint32_t, 4> high, pairs;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          high.at[w] = RoundToTf32(values[j][w]);
          pairs.at[w] = NarrowPair<BFloat16>(values[j][w], Low(values[j][w]));
        }
        const unsigned at = Swizzled(square, chunk) + j * kSquares * 128;
        *reinterpret_cast<decltype(high)*>(rows + at) = high;
        *reinterpret_cast<decltype(high)*>(rows + (at ^ 64)) = pairs;
      }
    }
    FenceBeforeTma();
  }

  // Starts the product of the step that was split last. A barrier must have come since. Before
  // the first step it multiplies leftovers, which the next call overwrites: a branch around wgmma
  // would make ptxas wait for each one.
  DEVICE void MultiplyLast(const Scratch& scratch) {
    const uint64_t rows = SwizzledDescriptor(SharedAddress(scratch.rows[(steps_ - 1) % 2]));
    Pin(sums_);
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      WgmmaTf32(sums_, high_[i], rows + 2 * i, i > 0 || steps_ % kStepsPerSum != 1);
      Wgmma<BFloat16>(sums_, pairs_[i], rows + 4 + 2 * i);
    }
    WgmmaCommit();
  }

  DEVICE void AddToTotals() {
    Pin(sums_);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) totals_[i] += sums_[i];
  }

  uint32_t high_[2][4] = {}, pairs_[2][4] = {};
  float sums_[kColumns / 2] = {}, totals_[kColumns / 2] = {};
  unsigned steps_ = 0;
};

}  // namespace paddle_ext::rank_attention
