// Hopper's warpgroup matrix instructions (sm_90a). Elsewhere they compile to nothing.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
#pragma once

#include "common/tensor_core.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SM90A_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SM90A_ASM(...)
#endif

namespace paddle_ext {

inline constexpr int kWarpgroup = 128;

// The matrix descriptor of an operand in shared memory, which has swizzled rows of 128 bytes in
// groups of eight. An MN-major operand continues along M or N in TMA boxes `box_bytes` apart.
DEVICE uint64_t SwizzledDescriptor(uint32_t address, uint32_t box_bytes = 16) {
  constexpr uint32_t kGroupBytes = 1024, kSwizzle128 = 1u << 30;
  return BitCast<uint64_t>(
      uint2{(address & 0x3ffff) >> 4 | box_bytes << 12, kGroupBytes >> 4 | kSwizzle128});
}

// Call this after writing registers that a Wgmma will read.
DEVICE void WgmmaFence() { SM90A_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
DEVICE void WgmmaCommit() { SM90A_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int kPending>
DEVICE void WgmmaWait() {
  SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving reads or writes of accumulators across this point.
template <int kCount>
DEVICE void Pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Moves registers between the warpgroups of a block.
template <int kCount>
DEVICE void TakeRegisters() {
  SM90A_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void GiveUpRegisters() {
  SM90A_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// clang-format off
#define REGISTERS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGISTERS_16 REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_32 REGISTERS_16 ", %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_48 REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39" \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define REGISTERS_64 REGISTERS_48 ", %48, %49, %50, %51, %52, %53, %54, %55" \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_72 REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define REGISTERS_80 REGISTERS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define REGISTERS_88 REGISTERS_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define REGISTERS_96 REGISTERS_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_104 REGISTERS_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define REGISTERS_112 REGISTERS_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define REGISTERS_128 REGISTERS_112 ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define OPERANDS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define OPERANDS_8(i) OPERANDS_4(i), OPERANDS_4(i + 4)
#define OPERANDS_16(i) OPERANDS_8(i), OPERANDS_8(i + 8)
#define OPERANDS_32(i) OPERANDS_16(i), OPERANDS_16(i + 16)
#define OPERANDS_48(i) OPERANDS_32(i), OPERANDS_16(i + 32)
#define OPERANDS_64(i) OPERANDS_48(i), OPERANDS_16(i + 48)
#define OPERANDS_72(i) OPERANDS_64(i), OPERANDS_8(i + 64)
#define OPERANDS_80(i) OPERANDS_72(i), OPERANDS_8(i + 72)
#define OPERANDS_88(i) OPERANDS_80(i), OPERANDS_8(i + 80)
#define OPERANDS_96(i) OPERANDS_88(i), OPERANDS_8(i + 88)
#define OPERANDS_104(i) OPERANDS_96(i), OPERANDS_8(i + 96)
#define OPERANDS_112(i) OPERANDS_104(i), OPERANDS_8(i + 104)
#define OPERANDS_128(i) OPERANDS_112(i), OPERANDS_16(i + 112)
#define WGMMA_AS(type, n, count, rest, ...)                                                      \
  SM90A_ASM("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                      \
            " {" REGISTERS_##count "}, " rest ";" : OPERANDS_##count(0) : __VA_ARGS__)
#define WGMMA(n, count, ...)                                                                     \
  if constexpr (kCount == count && kHalf) { WGMMA_AS("f16", n, count, __VA_ARGS__); }            \
  if constexpr (kCount == count && !kHalf) { WGMMA_AS("bf16", n, count, __VA_ARGS__); }

// Starts c[64, 2 * kCount] += a[64, 16] @ b. Each warp has 16 rows of a and c, laid out as for Mma.
// b is in shared memory, and is K-major.
template <typename T, int kCount>
DEVICE void Wgmma(float (&c)[kCount], const uint32_t (&a)[4], uint64_t b) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  WGMMA(16, 8, "{%8, %9, %10, %11}, %12, 1, 1, 1, 0", INPUTS)
  WGMMA(32, 16, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", INPUTS)
  WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", INPUTS)
  WGMMA(96, 48, "{%48, %49, %50, %51}, %52, 1, 1, 1, 0", INPUTS)
  WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", INPUTS)
  WGMMA(144, 72, "{%72, %73, %74, %75}, %76, 1, 1, 1, 0", INPUTS)
  WGMMA(160, 80, "{%80, %81, %82, %83}, %84, 1, 1, 1, 0", INPUTS)
  WGMMA(176, 88, "{%88, %89, %90, %91}, %92, 1, 1, 1, 0", INPUTS)
  WGMMA(192, 96, "{%96, %97, %98, %99}, %100, 1, 1, 1, 0", INPUTS)
  WGMMA(208, 104, "{%104, %105, %106, %107}, %108, 1, 1, 1, 0", INPUTS)
  WGMMA(224, 112, "{%112, %113, %114, %115}, %116, 1, 1, 1, 0", INPUTS)
  WGMMA(256, 128, "{%128, %129, %130, %131}, %132, 1, 1, 1, 0", INPUTS)
}

// The same in TF32, where a is [64, 8], laid out as for MmaTf32. Unless it `adds`, c is overwritten.
template <int kCount>
DEVICE void WgmmaTf32(float (&c)[kCount], const uint32_t (&a)[4], uint64_t b, bool adds) {
#define WGMMA_TF32(n, count, rest, flag)                                                         \
  if constexpr (kCount == count) {                                                               \
    SM90A_ASM("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0;\n"                              \
              "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" REGISTERS_##count "}, " \
              rest ", adds, 1, 1; }" : OPERANDS_##count(0) : INPUTS, "r"(int{adds}));            \
  }
  WGMMA_TF32(64, 32, "{%32, %33, %34, %35}, %36", "%37")
  WGMMA_TF32(96, 48, "{%48, %49, %50, %51}, %52", "%53")
  WGMMA_TF32(128, 64, "{%64, %65, %66, %67}, %68", "%69")
  WGMMA_TF32(160, 80, "{%80, %81, %82, %83}, %84", "%85")
#undef INPUTS
}

// Wgmma with a in shared memory too. The flags say which operands are MN-major.
template <typename T, bool kDownA, bool kDownB, int kCount>
DEVICE void WgmmaShared(float (&c)[kCount], uint64_t a, uint64_t b) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
#define INPUTS "l"(a), "l"(b), "n"(int{kDownA}), "n"(int{kDownB})
  WGMMA(64, 32, "%32, %33, 1, 1, 1, %34, %35", INPUTS)
  WGMMA(128, 64, "%64, %65, 1, 1, 1, %66, %67", INPUTS)
  WGMMA(192, 96, "%96, %97, 1, 1, 1, %98, %99", INPUTS)
  WGMMA(256, 128, "%128, %129, 1, 1, 1, %130, %131", INPUTS)
#undef INPUTS
}
// clang-format on

}  // namespace paddle_ext
