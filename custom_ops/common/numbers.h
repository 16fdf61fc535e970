// The 16-bit floats, with conversions that give the same bits on the host and the device.
#pragma once

#include <type_traits>

#include "common/base.h"

namespace paddle_ext {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

HOST_DEVICE float Widen(float value) { return value; }
HOST_DEVICE double Widen(double value) { return value; }
HOST_DEVICE float Widen(BFloat16 value) { return BitCast<float>(uint32_t{value.bits} << 16); }

// The host's conversions select instead of branching, so that loops over them vectorize.
HOST_DEVICE float Widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t magnitude = value.bits & 0x7fffu;
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  const uint32_t rebias = magnitude >= 0x7c00u ? 224u << 23 : 112u << 23;
  const uint32_t wide = magnitude < 0x400u ? subnormal : (magnitude << 13) + rebias;
  return BitCast<float>(wide | (value.bits & 0x8000u) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <typename T>
HOST_DEVICE T Narrow(Acc<T> value) {
  return value;
}

template <>
HOST_DEVICE BFloat16 Narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  BFloat16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
#else
  const uint32_t bits = BitCast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fffu : rounded)};
#endif
}

template <>
HOST_DEVICE Half Narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  Half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
#else
  const uint32_t bits = BitCast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are: the addition does the rounding.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < 113u << 23 ? subnormal : normal < 0x7c00u ? normal : 0x7c00u;
  return {static_cast<uint16_t>(value != value ? 0x7fffu : finite | (bits >> 16 & 0x8000u))};
#endif
}

// Element access for small tensors whose float type is known only at run time.
template <typename A>
HOST_DEVICE A LoadAs(Dtype dtype, const void* data, int64_t index) {
  if (dtype == Dtype::kFloat16) return Widen(static_cast<const Half*>(data)[index]);
  if (dtype == Dtype::kBFloat16) return Widen(static_cast<const BFloat16*>(data)[index]);
  return static_cast<const A*>(data)[index];
}

template <typename A>
HOST_DEVICE void StoreAs(Dtype dtype, void* data, int64_t index, A value) {
  if (dtype == Dtype::kFloat16) {
    static_cast<Half*>(data)[index] = Narrow<Half>(value);
  } else if (dtype == Dtype::kBFloat16) {
    static_cast<BFloat16*>(data)[index] = Narrow<BFloat16>(value);
  } else {
    static_cast<A*>(data)[index] = value;
  }
}

// Each calls `body(T{})` with the C++ type of `dtype`, which the op has checked.
template <typename Body>
auto DispatchHalf(Dtype dtype, Body body) {
  return dtype == Dtype::kFloat16 ? body(Half{}) : body(BFloat16{});
}

template <typename Body>
auto DispatchWide(Dtype dtype, Body body) {
  return dtype == Dtype::kFloat64 ? body(double{}) : body(float{});
}

template <typename Body>
auto DispatchFloat(Dtype dtype, Body body) {
  return SizeOf(dtype) == 2 ? DispatchHalf(dtype, body) : DispatchWide(dtype, body);
}

template <typename Body>
auto DispatchBool(bool value, Body body) {
  return value ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace paddle_ext
