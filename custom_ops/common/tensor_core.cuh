// Wrappers for mma.sync and ldmatrix (sm_80 and up), and for arithmetic on packed 16-bit floats.
//
// The fragments of mma.m16n8k16, for the lane 4 * g + t. A register of A or B holds two values.
//
//   A        k = 2t, 2t+1   k = 2t+8, 2t+9      B      k = 2t, 2t+1   k = 2t+8, 2t+9
//   row g        a[0]           a[2]            column g   b[0]           b[1]
//   row g+8      a[1]           a[3]
//                                               C      column 2t      column 2t+1
//                                               row g      c[0]           c[1]
//                                               row g+8    c[2]           c[3]
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include "common/ptx.cuh"
#include "common/vector.cuh"

namespace paddle_ext {

// The offset of a 16-byte chunk in rows of 128 bytes, permuted as TMA's 128-byte swizzle does it,
// so that the same chunk of eight rows covers every bank.
DEVICE uint32_t Swizzled(uint32_t row, uint32_t chunk) {
  return row * 128 + (chunk ^ row % 8) * 16;
}

// Four 8 x 8 matrices of 16-bit units. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
DEVICE void LoadMatrices(uint32_t* to, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// The first two of those, transposed.
DEVICE void LoadTwoTransposed(uint32_t* to, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(address)
               : "memory");
}

DEVICE uint32_t TransposeMatrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c[16, 8] += a[16, 16] @ b[16, 8]
template <typename T>
DEVICE void Mma(float* c, const uint32_t* a, const uint32_t* b) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Half>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}

// c[16, 8] += a[16, 8] @ b[8, 8] in TF32. A register holds one value: k = t where Mma's holds 2t
// and 2t + 1, and k = t + 4 where that holds 2t + 8 and 2t + 9.
DEVICE void MmaTf32(float* c, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE uint32_t RoundToTf32(float value) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900  // Only here is it one instruction.
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
  return rounded;
}

HOST_DEVICE constexpr uint32_t BothHalves(uint32_t half) { return half * 0x10001u; }

// Copies one half of a register to both halves. Written this way it costs no instruction, because
// the consumer can select a half.
DEVICE uint32_t SpreadHalf(uint32_t pair, int half) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// (bits & mask) ^ flip in one instruction, which the compiler does not find for two constants.
DEVICE uint32_t MaskAndFlip(uint32_t bits, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

// Arithmetic on two 16-bit floats in a register. Each operation rounds once.
template <typename T>
struct Pairs {
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr uint32_t kSign = BothHalves(0x8000), kOne = BothHalves(kHalf ? 0x3c00 : 0x3f80);
  // The power of two whose unit in the last place is 1: 1024 or 128.
  static constexpr uint32_t kIntegers = BothHalves(kHalf ? 0x6400 : 0x4300);

  static constexpr int kMantissa = kHalf ? 10 : 7;

  // A positive integer that T holds exactly.
  static constexpr uint32_t Integer(uint32_t value) {
    int exponent = 0;
    while (value >> (exponent + 1)) ++exponent;
    return kOne + BothHalves((exponent - 1) * (1 << kMantissa) + (value << kMantissa >> exponent));
  }

  static DEVICE uint32_t Fma(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    if constexpr (kHalf) {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    }
    return result;
  }

  static DEVICE uint32_t Add(uint32_t a, uint32_t b) { return Fma(a, kOne, b); }
  static DEVICE uint32_t Multiply(uint32_t a, uint32_t b) { return Fma(a, b, kSign); }
};

}  // namespace paddle_ext
