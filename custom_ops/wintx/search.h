// The best local scale and codes for one group, for the host and the device. Inner loops run over
// candidates and have no branches, so that they vectorize on the CPU.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/numbers.h"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

// In units of the column's super scale, so that a step is a local scale.
struct Group {
  float at[kWintxGroup], importance[kWintxGroup];
  bool is_weighted;  // Or else every importance is 1.

  HOST_DEVICE void Measure(float& rms, float& peak) const {
    float squares = peak = 0;
    for (const float x : at) squares += x * x, peak = fmaxf(peak, fabsf(x));
    rms = sqrtf(squares / kWintxGroup);
  }

  // The error of a local scale of zero.
  HOST_DEVICE float Energy() const {
    float energy = 0;
    for (int row = 0; row < kWintxGroup; ++row) energy += importance[row] * at[row] * at[row];
    return energy;
  }
};

struct Fit {
  int local;
  float error;
};

// A column's best candidate so far, with its scale times `factor` and with this codebook; or with
// its own, for -1.
struct Trial {
  float factor;
  int book;
};

HOST_DEVICE float Lesser(float a, float b) { return a < b ? a : b; }

// A byte picks one of 256 points in four dimensions. All of them are tried, at every local scale.
// To rank a column's trials, the two likeliest local scales are enough.
struct Int2Search {
  using Word = uint8_t;
  static constexpr int kMaxLocal = 15, kMaxLevel = 32;
  static constexpr float kLikelyShare = 0.82f;  // A group's likeliest step, over its TopStep.
  static constexpr Trial kTrials[] = {{1, 0}, {-1, 0}, {1, 1}, {-1, 1}, {0.8f, -1}};
  static constexpr Trial kEstimatedTrials[] = {{kLikelyShare, 0}, {-1, 0}, {1, 1}, {-1, 1}};

  // In 256ths, so that every way to evaluate a code is exact and all decoders agree. Of the maps
  // that stay within 15 bits, these two did best on Gaussian samples.
  struct Map {
    int scale, zp;
  };
  static HOST_DEVICE Map Book(int book) { return book ? Map{30964, 284596} : Map{30962, 322769}; }

  static HOST_DEVICE double TopStep(double rms, double peak) {
    return fmax(0.062 * rms, peak / 36);
  }

  // For a group that is not weighted.
  static HOST_DEVICE float Estimate(const Group& group, int book) {
    float rms, peak;
    group.Measure(rms, peak);
    return BestOf<2, false>(
               group, book,
               fminf(fmaxf(floorf(kLikelyShare * TopStep(rms, peak)), 1), kMaxLocal - 1))
        .error;
  }

  static HOST_DEVICE Fit BestLocal(const Group& group, int book) {
    return group.is_weighted ? BestOf<kMaxLocal, true>(group, book, 1)
                             : BestOf<kMaxLocal, false>(group, book, 1);
  }

  static HOST_DEVICE void Write(const Group& group, int book, int local, Word* out,
                                int64_t stride) {
    group.is_weighted ? WriteNearest<true>(group, book, local, out, stride)
                      : WriteNearest<false>(group, book, local, out, stride);
  }

 private:
  // A quad is the four rows of one byte. As many share the work of expanding a point as fill a
  // CPU's vectors, or as leave a GPU's thread the registers for kSteps results of each.
  static constexpr int QuadsAtOnce([[maybe_unused]] int steps) {
#ifdef __CUDA_ARCH__
    return steps > 2 ? 4 : 8;
#else
    return kWintxGroup / 4;
#endif
  }

  struct Point {
    float levels[4], squares[4];

    HOST_DEVICE Point(Map map, int byte) {
      const int code = (byte * map.scale + map.zp + 128) >> 8;
      for (int row = 0; row < 4; ++row) {
        levels[row] = int2_format::Level(code, row), squares[row] = levels[row] * levels[row];
      }
    }
  };

  // At step s, a quad's error is energy + s * (Cost(s) - energy). A cost is never negative.
  template <int kCount, bool kWeighted>
  struct Quads {
    float pull[4][kCount], importance[4][kCount], energy[kCount] = {};

    HOST_DEVICE Quads(const Group& group, int first_row) {
      UNROLL
      for (int i = 0; i < 4 * kCount; ++i) {
        const float x = group.at[first_row + i], weight = group.importance[first_row + i];
        pull[i % 4][i / 4] = -2 * weight * x, importance[i % 4][i / 4] = weight;
        energy[i / 4] += weight * x * x;
      }
    }

    // Such floats have the order of their bits, and Hopper finds the least of three integers at
    // once.
    HOST_DEVICE int Cost(int quad, const Point& point, float step) const {
      float norm = 0, rest = energy[quad];
      UNROLL
      for (int row = 0; row < 4; ++row) {
        norm += (kWeighted ? importance[row][quad] : 1) * point.squares[row];
        rest += pull[row][quad] * point.levels[row];
      }
      return BitCast<int>(step * norm + rest);
    }
  };

  static HOST_DEVICE int Least(int a, int b, int c) {
#ifdef __CUDA_ARCH__
    return __vimin3_s32(a, b, c);
#else
    return std::min(a, std::min(b, c));
#endif
  }

  // The best of a local scale of zero and of kSteps from `first` on.
  template <int kSteps, bool kWeighted>
  static HOST_DEVICE Fit BestOf(const Group& group, int book, float first) {
    float gains[kSteps] = {};
    constexpr int kCount = QuadsAtOnce(kSteps);
    ROLLED
    for (int row = 0; row < kWintxGroup; row += 4 * kCount) {
      const Quads<kCount, kWeighted> quads(group, row);
      int least[kSteps][kCount];
      memset(least, 0x7f, sizeof(least));
      ROLLED
      for (int byte = 0; byte < 256; byte += 2) {
        const Point even(Book(book), byte), odd(Book(book), byte + 1);
        SIMD for (int i = 0; i < kCount; ++i) {
          UNROLL
          for (int s = 0; s < kSteps; ++s) {
            least[s][i] =
                Least(least[s][i], quads.Cost(i, even, first + s), quads.Cost(i, odd, first + s));
          }
        }
      }
      UNROLL
      for (int i = 0; i < kSteps * kCount; ++i) {
        const int s = i / kCount, quad = i % kCount;
        gains[s] += (first + s) * (BitCast<float>(least[s][quad]) - quads.energy[quad]);
      }
    }
    Fit best{0, 0};
    UNROLL
    for (int s = 0; s < kSteps; ++s) {
      if (gains[s] < best.error) best = {static_cast<int>(first) + s, gains[s]};
    }
    return {best.local, best.error + group.Energy()};
  }

  template <bool kWeighted>
  static HOST_DEVICE void WriteNearest(const Group& group, int book, float local, Word* out,
                                       int64_t stride) {
    constexpr int kCount = QuadsAtOnce(2);
    ROLLED
    for (int row = 0; row < kWintxGroup; row += 4 * kCount) {
      const Quads<kCount, kWeighted> quads(group, row);
      int least[kCount], best[kCount] = {};
      memset(least, 0x7f, sizeof(least));
      ROLLED
      for (int byte = 0; byte < 256; ++byte) {
        const Point point(Book(book), byte);
        SIMD for (int i = 0; i < kCount; ++i) {
          const int cost = quads.Cost(i, point, local);
          best[i] = cost < least[i] ? byte : best[i], least[i] = cost < least[i] ? cost : least[i];
        }
      }
      UNROLL
      for (int i = 0; i < kCount; ++i) out[(row / 4 + i) * stride] = best[i];
    }
  }
};

// Runs of 3-bit windows that share a bit, which is a trellis of two states. The local scale is
// searched on a coarse grid, and then on a fine one around the best.
struct Int25Search {
  using Word = uint16_t;
  static constexpr int kMaxLocal = (1 << int25_format::kScaleBits) - 1, kMaxLevel = 4;
  static constexpr Trial kTrials[] = {{1, 0}, {-1, 0}};

  static HOST_DEVICE double TopStep(double rms, double peak) { return fmax(0.7 * rms, peak / 2.9); }

  // For each of kCount steps, the best bits so far for either value of the last one.
  template <int kCount>
  struct Trellis {
    float error[2][kCount] = {};
    int bits[2][kCount] = {};

    // A run's first window is free to choose its top bit.
    HOST_DEVICE void StartRun() {
      SIMD for (int c = 0; c < kCount; ++c) {
        const int best = error[1][c] < error[0][c] ? bits[1][c] : bits[0][c];
        error[0][c] = error[1][c] = Lesser(error[0][c], error[1][c]);
        bits[0][c] = (best & 0x7fff) << 1, bits[1][c] = bits[0][c] | 1;
      }
    }

    // A window (top, middle, last) is worth 4 * top + 2 * middle + last - 4.
    HOST_DEVICE void Take(float x, float importance, const float (&reciprocals)[kCount]) {
      SIMD for (int c = 0; c < kCount; ++c) {
        const auto extend = [&](int top, int last, int& extended) {
          const float beyond = x * reciprocals[c] - (4 * top + last - 3), miss = fabsf(beyond) - 1;
          extended = (bits[top][c] & 0xffff) << 2 | (beyond > 0) << 1 | last;
          return error[top][c] + importance * miss * miss;
        };
        int b00, b10, b01, b11;
        const float e00 = extend(0, 0, b00), e10 = extend(1, 0, b10);
        const float e01 = extend(0, 1, b01), e11 = extend(1, 1, b11);
        error[0][c] = Lesser(e00, e10), bits[0][c] = e00 < e10 ? b00 : b10;
        error[1][c] = Lesser(e01, e11), bits[1][c] = e01 < e11 ? b01 : b11;
      }
    }

    // Calls done(word, bits) with the first step's choice for each word.
    template <typename Done>
    HOST_DEVICE void Run(const Group& group, const float (&reciprocals)[kCount], Done done) {
      using namespace int25_format;
      for (int row = 0; row < kWintxGroup; ++row) {
        const int in_word = row % kRowsPerWord;
        if (in_word == 0 || in_word == 3) StartRun();
        Take(group.at[row], group.importance[row], reciprocals);
        if (in_word == kRowsPerWord - 1 || row == kWintxGroup - 1) {
          done(row / kRowsPerWord, (error[1][0] < error[0][0] ? bits[1][0] : bits[0][0])
                                       << Shift(in_word));
        }
      }
    }
  };

  static HOST_DEVICE Fit BestLocal(const Group& group, int) {
    constexpr int kGrid = 16;
    float rms, peak;
    group.Measure(rms, peak);
    float low = 0.36f * rms, gap = (TopStep(rms, peak) - low) / (kGrid - 1);
    Fit best{0, group.Energy()};
    for (int round = 0; round < 2; ++round) {
      float locals[kGrid], reciprocals[kGrid];
      for (int c = 0; c < kGrid; ++c) {
        locals[c] = fminf(fmaxf(rintf(low + c * gap), 1), kMaxLocal),
        reciprocals[c] = 1 / locals[c];
      }
      Trellis<kGrid> trellis;
      trellis.Run(group, reciprocals, [](int, int) {});
      for (int c = 0; c < kGrid; ++c) {
        const float error =
            Lesser(trellis.error[0][c], trellis.error[1][c]) * locals[c] * locals[c];
        if (error < best.error) best = {static_cast<int>(locals[c]), error};
      }
      gap *= 2.0f / kGrid, low = best.local - gap * (kGrid - 1) / 2;
    }
    return best;
  }

  static HOST_DEVICE void Write(const Group& group, int, int local, Word* out, int64_t stride) {
    Trellis<1>().Run(group, {1.0f / Max(local, 1)}, [&](int word, int bits) {
      out[word * stride] = word == int25_format::kScaleWord ? bits | local : bits;
    });
  }
};

}  // namespace paddle_ext::wintx
