// The engines of mainloop_sm80.cuh. Each holds a thread's share of acc[kRows, kColumns], and has:
//
//   Step(a, b)         acc += a @ b, for one stage of each operand
//   ForEachRun(body)   calls body(row, column, values) for each 16 bytes of adjacent results
#pragma once

#include "common/tensor_core.cuh"
#include "rank_attention/tile_gemm.cuh"

namespace paddle_ext::rank_attention {

// A thread owns 4 x 4 squares, 32 rows and 64 columns apart. A warp covers 4 by 8 of them.
template <typename T, int kTileColumns>
class FmaEngine {
 public:
  using Element = T;
  static constexpr int kRows = 64, kColumns = kTileColumns;

  template <typename A, typename B>
  DEVICE void Step(const A& a, const B& b) {
#pragma unroll
    for (int depth = 0; depth < kStepDepth<T>; depth += 4) {
      T left[kM][4], right[kN][4];
#pragma unroll
      for (int i = 0; i < kM; i += 4) a.LoadSquare(Row(i), depth, left + i);
#pragma unroll
      for (int j = 0; j < kN; j += 4) b.LoadSquare(Column(j), depth, right + j);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int i = 0; i < kM; ++i) {
#pragma unroll
          for (int j = 0; j < kN; ++j) acc_[i][j] += left[i][k] * right[j][k];
        }
      }
    }
  }

  template <typename Body>
  DEVICE void ForEachRun(Body body) const {
#pragma unroll
    for (int i = 0; i < kM; ++i) {
#pragma unroll
      for (int j = 0; j < kN; j += kVectorSize<T>) body(Row(i), Column(j), &acc_[i][j]);
    }
  }

 private:
  static constexpr int kM = kRows / 8, kN = kColumns / 16;

  static DEVICE int Row(int i) {
    return i / 4 * 32 + threadIdx.x / 64 * 16 + threadIdx.x % 32 / 8 * 4 + i % 4;
  }
  static DEVICE int Column(int j) {
    return j / 4 * 64 + threadIdx.x / 32 % 2 * 32 + threadIdx.x % 8 * 4 + j % 4;
  }

  T acc_[kM][kN] = {};
};

// fp32 on tensor cores. A value is its nearest TF32 number, `high`, plus a `low` that is 2^11 times
// smaller. With kCorrects,
//
//   a * b = high(a) * high(b) + low(a) * b + a * low(b),
//
// where bf16 is precise enough for the two small terms: a product is off by about 2^-21 of itself.
// A bf16 mma is twice as deep as a TF32 one, so the corrections only double the work. Tensor cores
// truncate as they add, so each step sums from zero, and joins `acc` by an fp32 addition.
//
// A warp owns 32 rows by half the columns. Neither the order of k nor that of the rows and columns
// matters within an mma, so lane 4g + t reads 4 x 4 squares of both operands with 16-byte loads:
// k from 4t on, by four rows or columns from 4 * Square(g) on. The square's four rows go to the
// halves of two A fragments, and its four columns to four B fragments.
template <int kTileColumns, bool kCorrects>
class MmaEngine {
 public:
  using Element = float;
  static constexpr int kRows = 64, kColumns = kTileColumns;

  template <typename A, typename B>
  DEVICE void Step(const A& a, const B& b) {
    const int side = 4 * Square(threadIdx.x % kWarp / 4), depth = threadIdx.x % 4 * 4;
    float values[4][4];
    a.LoadSquare(FirstRow() + side, depth, values);
    const Terms rows[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      b.LoadSquare(FirstColumn(square) + side, depth, values);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Terms column(values[j]);
#pragma unroll
        for (int i = 0; i < 2; ++i) Multiply(acc_[square][i][j], rows + 2 * i, column);
      }
    }
  }

  template <typename Body>
  DEVICE void ForEachRun(Body body) const {
    const int first_row = FirstRow() + 4 * Square(threadIdx.x % kWarp / 4);
#pragma unroll
    for (int run = 0; run < 8 * kSquares; ++run) {
      const int square = run / 8, i = run / 4 % 2, c = run % 4;
      const auto& sums = acc_[square][i];
      const float values[4] = {sums[0][c], sums[1][c], sums[2][c], sums[3][c]};
      body(first_row + 2 * i + c / 2, FirstColumn(square) + 4 * Square(threadIdx.x % 4 * 2 + c % 2),
           values);
    }
  }

 private:
  static constexpr int kSquares = kColumns / 64;

  // Four values along k, as the registers of two TF32 and two bf16 fragments.
  struct Terms {
    uint32_t high[4], whole[2], low[2];

    DEVICE Terms(const float (&values)[4]) {
      float rest[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        high[k] = RoundToTf32(values[k]);
        rest[k] = values[k] - __uint_as_float(high[k]);
      }
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        whole[k / 2] = NarrowPair<BFloat16>(values[k], values[k + 1]);
        low[k / 2] = NarrowPair<BFloat16>(rest[k], rest[k + 1]);
      }
    }
  };

  // This order spreads a quarter of a warp over all the banks, and its results over 64 bytes.
  static DEVICE int Square(int g) { return g % 2 * 4 + g / 2; }
  static DEVICE int FirstRow() { return threadIdx.x / 64 * 32; }
  static DEVICE int FirstColumn(int square) { return square * 64 + threadIdx.x / kWarp % 2 * 32; }

  static DEVICE void Multiply(float (&acc)[4], const Terms* rows, const Terms& column) {
    const Terms &top = rows[0], &bottom = rows[1];
    float step[4] = {};
    if constexpr (kCorrects) {
      const uint32_t low[] = {top.low[0], bottom.low[0], top.low[1], bottom.low[1]};
      const uint32_t whole[] = {top.whole[0], bottom.whole[0], top.whole[1], bottom.whole[1]};
      Mma<BFloat16>(step, low, column.whole);
      Mma<BFloat16>(step, whole, column.low);
    }
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      const uint32_t high[] = {top.high[k], bottom.high[k], top.high[k + 1], bottom.high[k + 1]};
      MmaTf32(kCorrects ? step : acc, high, column.high + k);
    }
    if constexpr (kCorrects) {
#pragma unroll
      for (int c = 0; c < 4; ++c) acc[c] += step[c];
    }
  }

  float acc_[kSquares][2][4][4] = {};
};

}  // namespace paddle_ext::rank_attention
