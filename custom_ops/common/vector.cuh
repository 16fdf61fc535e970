// Vectors of N elements that move in one access, and their conversion to and from the accumulator.
#pragma once

#include "common/gpu.h"
#include "common/numbers.h"

namespace paddle_ext {

template <typename T>
inline constexpr int kVectorSize = kVectorBytes / sizeof(T);

// Two 16-bit floats share a register, the first in the low half.
template <typename T>
DEVICE uint32_t NarrowPair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <typename T>
DEVICE float WidenFromPair(uint32_t pair, int half) {
  if constexpr (std::is_same_v<T, Half>) {
    return Widen(Half{static_cast<uint16_t>(pair >> 16 * half)});
  } else {
    return __uint_as_float(half ? pair & 0xffff0000u : pair << 16);
  }
}

template <typename T, int N>
struct alignas(Min(sizeof(T) * N, kVectorBytes)) Vector {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  static DEVICE Vector Load(const void* from) { return *static_cast<const Vector*>(from); }

  // Stores to global memory. A plain assignment would let the compiler store word by word.
  DEVICE void Store(void* to) const {
    if constexpr (sizeof(Vector) % kVectorBytes == 0) {
#pragma unroll
      for (int i = 0; i < sizeof(Vector) / kVectorBytes; ++i) {
        uint4 bits;
        memcpy(&bits, reinterpret_cast<const char*>(words) + i * kVectorBytes, kVectorBytes);
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(static_cast<uint4*>(to) + i),
                     "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
                     : "memory");
      }
    } else {
      *static_cast<Vector*>(to) = *this;
    }
  }

  // Element i is `value(i)`: a T as it is, or else rounded.
  template <typename Value>
  static DEVICE Vector From(Value value) {
    constexpr bool kRounds = !std::is_same_v<decltype(value(0)), T>;
    Vector vector;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (kPaired && kRounds) {
        vector.words[i / 2] = NarrowPair<T>(value(i), value(i + 1));
      } else if constexpr (kPaired) {
        vector.words[i / 2] = __byte_perm(value(i).bits, value(i + 1).bits, 0x5410);
      } else if constexpr (kRounds) {
        vector.words[i] = Narrow<T>(value(i));
      } else {
        vector.words[i] = value(i);
      }
    }
    return vector;
  }

  DEVICE Acc<T> operator[](int i) const {
    if constexpr (kPaired) {
      return WidenFromPair<T>(words[i / 2], i % 2);
    } else {
      return Widen(words[i]);
    }
  }
};

// N integers that move in one access.
template <typename T, int N>
struct alignas(sizeof(T) * N) Integers {
  T at[N];

  static DEVICE Integers Load(const void* from) { return *static_cast<const Integers*>(from); }
};

// Loads kCount 32-bit words in the widest accesses that there are, or gives zeros.
template <int kCount>
DEVICE void LoadWordsIf(bool condition, const void* from, uint32_t* to) {
  using Access = Integers<uint32_t, Min(kCount, kVectorSize<uint32_t>)>;
  Access words[sizeof(uint32_t[kCount]) / sizeof(Access)] = {};
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(Access); ++i) {
    if (condition) words[i] = static_cast<const Access*>(from)[i];
  }
  memcpy(to, words, sizeof(words));
}

// Calls `body(N)` with the widest access that rows of `width` elements allow: 16 bytes, or one
// element.
template <typename T, typename Body>
auto DispatchVectorSize(int64_t width, Body body) {
  return width % kVectorSize<T> == 0 ? body(std::integral_constant<int, kVectorSize<T>>{})
                                     : body(std::integral_constant<int, 1>{});
}

}  // namespace paddle_ext
