// The best local scale and codes for one group, for the host and the device. Inner loops run over
// candidates and have no branches, so that they vectorize on the CPU.
#pragma once

#include <cmath>

#include "common/numbers.h"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

// In units of the column's super scale, so that a step is a local scale.
struct Group {
  float at[kWintxGroup], importance[kWintxGroup];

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
struct Int2Search {
  using Word = uint8_t;
  static constexpr int kMaxLocal = 15, kMaxLevel = 32;
  static constexpr Trial kTrials[] = {{1, 0}, {-1, 0}, {1, 1}, {-1, 1}, {0.8f, -1}};

  // In 256ths, so that every way to evaluate a code is exact and all decoders agree. Of the maps
  // that stay within 15 bits, these two did best on Gaussian samples.
  struct Map {
    int scale, zp;
  };
  static HOST_DEVICE Map Book(int book) { return book ? Map{30964, 284596} : Map{30962, 322769}; }

  static HOST_DEVICE double TopStep(double rms, double peak) {
    return fmax(0.062 * rms, peak / 36);
  }

  // For four rows and the points of kBatch bytes, the error at step s is s * (s * norm - dot) more
  // than at step 0.
  static constexpr int kBatch = 8;
  struct Terms {
    float norm[kBatch], dot[kBatch];

    HOST_DEVICE Terms(const Group& group, int first_row, Map map, int first_byte) {
      const float *x = group.at + first_row, *importance = group.importance + first_row;
      SIMD for (int i = 0; i < kBatch; ++i) {
        const int code = ((first_byte + i) * map.scale + map.zp + 128) >> 8;
        float squares = 0, products = 0;
        for (int row = 0; row < 4; ++row) {
          const float q = int2_format::Level(code, row);
          squares += importance[row] * q * q, products += 2 * importance[row] * x[row] * q;
        }
        norm[i] = squares, dot[i] = products;
      }
    }
  };

  static HOST_DEVICE Fit BestLocal(const Group& group, int book) {
    float gains[kMaxLocal + 1] = {};
    for (int row = 0; row < kWintxGroup; row += 4) {
      float least[kMaxLocal + 1];
      for (float& value : least) value = INFINITY;
      for (int byte = 0; byte < 256; byte += kBatch) {
        const Terms terms(group, row, Book(book), byte);
        SIMD for (int s = 0; s <= kMaxLocal; ++s) {
          const auto two = [&](int i) {
            return Lesser(s * terms.norm[i] - terms.dot[i],
                          s * terms.norm[i + 1] - terms.dot[i + 1]);
          };
          least[s] = Lesser(least[s], Lesser(Lesser(two(0), two(2)), Lesser(two(4), two(6))));
        }
      }
      for (int s = 0; s <= kMaxLocal; ++s) gains[s] += s * least[s];
    }
    Fit best{0, 0};
    for (int s = 1; s <= kMaxLocal; ++s) {
      if (gains[s] < best.error) best = {s, gains[s]};
    }
    return {best.local, best.error + group.Energy()};
  }

  static HOST_DEVICE void Write(const Group& group, int book, int local, Word* out,
                                int64_t stride) {
    for (int row = 0; row < kWintxGroup; row += 4, out += stride) {
      float least = INFINITY;
      int best = 0;
      for (int byte = 0; byte < 256; byte += kBatch) {
        const Terms terms(group, row, Book(book), byte);
        for (int i = 0; i < kBatch; ++i) {
          const float error = local * terms.norm[i] - terms.dot[i];
          if (error < least) least = error, best = byte + i;
        }
      }
      *out = best;
    }
  }
};

// Runs of 3-bit windows that share a bit, which is a trellis of two states. The local scale is
// searched on a coarse grid, and then on a fine one around the best.
struct Int25Search {
  using Word = uint16_t;
  static constexpr int kMaxLocal = 8191, kMaxLevel = 4;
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
    float squares = 0, peak = 0;
    for (const float x : group.at) squares += x * x, peak = fmaxf(peak, fabsf(x));
    const float rms = sqrtf(squares / kWintxGroup);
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
