// Quantizing and repacking, one scale or byte at a time, for the host and the device.
#pragma once

#include <cmath>

#include "weight_only/weight_only.h"

namespace paddle_ext::weight_only {

struct Coordinates {
  int64_t k, n;
};

// The (k, n) of the code at `position`, which counts codes from the start of the buffer.
HOST_DEVICE Coordinates CodeAt(const PackedWeight& weight, int64_t position, bool arch70) {
  const int per_word = 32 / weight.bits, octets = 16 / weight.bits;
  if (arch70) {  // Row-major, with the even channels of a word first.
    const int64_t n = position % weight.n, slot = n % per_word;
    return {position / weight.n, n - slot + slot % octets * 2 + slot / octets};
  }
  const int channels = octets, slot = position % (8 * octets), in_tile = position % kTileDepth;
  const int64_t tile = position / (kTileDepth * channels), tiles = weight.k / kTileDepth;
  return {tile % tiles * kTileDepth + in_tile - slot + slot / octets + slot % octets * 8,
          tile / tiles * channels + position / kTileDepth % channels};
}

template <typename CodeOf>
HOST_DEVICE void PackByte(const PackedWeight& weight, int64_t byte, bool arch70, CodeOf code_of) {
  int packed = 0;
  for (int i = 0, count = 8 / weight.bits; i < count; ++i) {
    packed |= code_of(CodeAt(weight, byte * count + i, arch70)) << i * weight.bits;
  }
  weight.codes[byte] = packed;
}

HOST_DEVICE float LargestLevel(int bits) { return (1 << (bits - 1)) - 1; }

template <typename T>
struct FindScale {
  WeightQuantize job;

  HOST_DEVICE void operator()(int64_t index) const {
    const PackedWeight& weight = job.weight;
    const int64_t size = weight.group_size < 0 ? weight.k : weight.group_size;
    const int64_t first = index / weight.n * size, last = Min(first + size, weight.k);
    // Magnitudes order as their bits do, with NaN on top: it reaches the scale, and is not hidden.
    int largest = 0;
    for (int64_t k = first; k < last; ++k) {
      const T value = static_cast<const T*>(job.x)[k * weight.n + index % weight.n];
      largest = Max(largest, value.bits & 0x7fff);
    }
    static_cast<T*>(weight.scale)[index] =
        Narrow<T>(Widen(T{static_cast<uint16_t>(largest)}) / LargestLevel(weight.bits));
  }
};

template <typename T>
struct QuantizeByte {
  WeightQuantize job;

  HOST_DEVICE void operator()(int64_t byte) const {
    const PackedWeight& weight = job.weight;
    const float limit = LargestLevel(weight.bits);
    PackByte(weight, byte, job.arch70, [&](Coordinates at) {
      const T scale = static_cast<const T*>(weight.scale)[weight.ScaleRow(at.k) * weight.n + at.n];
      const T value = static_cast<const T*>(job.x)[at.k * weight.n + at.n];
      float level = roundf(Widen(value) / Widen(scale));
      // Under a scale of zero any code decodes to zero. These are the ones that Paddle writes.
      if (weight.bits == 4 && !(level < INFINITY)) level = -limit;
      level = level < limit ? (level > -limit ? level : -limit) : limit;
      return static_cast<int>(level + limit + 1);
    });
  }
};

struct ConvertByte {
  ConvertArch70 job;

  HOST_DEVICE void operator()(int64_t byte) const {
    const PackedWeight& weight = job.weight;
    PackByte(weight, byte, false, [&](Coordinates at) {
      const int per_word = 32 / weight.bits, slot = at.n % per_word;
      const int64_t position = at.k * weight.n + at.n - slot + slot / 2 + slot % 2 * per_word / 2;
      const int64_t bit = position * weight.bits;
      return job.arch70_codes[bit / 8] >> bit % 8 & ((1 << weight.bits) - 1);
    });
  }
};

}  // namespace paddle_ext::weight_only
