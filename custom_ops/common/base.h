// What all of the C++ shares: element types, integer helpers and the launchers' status.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define DEVICE __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

// Unrolls a loop on the device, or does not, in code that the host compiler also reads.
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLL
#define ROLLED
#endif

// For a loop whose iterations are independent: the device unrolls it, and the host vectorizes it.
#ifdef _OPENMP
#define SIMD _Pragma("omp simd")
#else
#define SIMD UNROLL
#endif

namespace paddle_ext {

enum class Dtype {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
  kComplex64,
  kComplex128,
  kOther,
};

struct DtypeInfo {
  const char* name;
  int bytes;
};

inline constexpr DtypeInfo kDtypes[] = {{"float16", 2},
                                        {"bfloat16", 2},
                                        {"float32", 4},
                                        {"float64", 8},
                                        {"uint8", 1},
                                        {"int8", 1},
                                        {"int16", 2},
                                        {"int32", 4},
                                        {"int64", 8},
                                        {"bool", 1},
                                        {"complex64", 8},
                                        {"complex128", 16},
                                        {"an unsupported dtype", 1}};

constexpr const char* NameOf(Dtype dtype) { return kDtypes[static_cast<int>(dtype)].name; }
constexpr int SizeOf(Dtype dtype) { return kDtypes[static_cast<int>(dtype)].bytes; }

// The accumulator type for sums of `dtype`.
constexpr Dtype AccumulatorOf(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
}

HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
HOST_DEVICE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
HOST_DEVICE constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
HOST_DEVICE constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }
HOST_DEVICE constexpr int64_t Clamp(int64_t a, int64_t low, int64_t high) {
  return Max(low, Min(a, high));
}

constexpr int64_t NextPowerOfTwo(int64_t a) {
  int64_t power = 1;
  while (power < a) power *= 2;
  return power;
}

template <typename To, typename From>
HOST_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline void* Advance(const void* pointer, int64_t elements, Dtype dtype) {
  return const_cast<char*>(static_cast<const char*>(pointer)) + elements * SizeOf(dtype);
}

struct [[nodiscard]] Status {
  const char* error = nullptr;  // A string with static lifetime, or null for success.
  bool unsupported = false;     // A library has no kernel for the call, and nothing was launched.
};

#define RETURN_IF_ERROR(expression)                                      \
  do {                                                                   \
    if (const Status status = (expression); status.error) return status; \
  } while (false)

}  // namespace paddle_ext
