// Hopper's warpgroup matrix instructions (sm_90a). Elsewhere they compile to nothing.
#pragma once

#include "common/tensor_core.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SM90A_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SM90A_ASM(...)
#endif

namespace paddle_ext {

inline constexpr int kWarpgroup = 128;

// Names an operand in shared memory: swizzled rows of 128 bytes, in groups of eight.
DEVICE uint64_t SwizzledDescriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// After writing registers that a Wgmma will read.
DEVICE void WgmmaFence() { SM90A_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void WgmmaCommit() { SM90A_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void WgmmaWait() {
  SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving reads or writes of accumulators across this point.
template <int kCount>
DEVICE void Pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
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
#define REGISTERS_32 REGISTERS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_64 REGISTERS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_128 REGISTERS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OPERANDS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define OPERANDS_8(i) OPERANDS_4(i), OPERANDS_4(i + 4)
#define OPERANDS_16(i) OPERANDS_8(i), OPERANDS_8(i + 8)
#define OPERANDS_32(i) OPERANDS_16(i), OPERANDS_16(i + 16)
#define OPERANDS_64(i) OPERANDS_32(i), OPERANDS_32(i + 32)
#define OPERANDS_128(i) OPERANDS_64(i), OPERANDS_64(i + 64)
#define WGMMA_AS(type, n, count, inputs)                                                         \
  SM90A_ASM("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                      \
            " {" REGISTERS_##count "}, " inputs ", 1, 1, 1, 0;"                                  \
            : OPERANDS_##count(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WGMMA(n, count, inputs)                                                                  \
  if constexpr (kCount == count && kHalf) { WGMMA_AS("f16", n, count, inputs); }                 \
  if constexpr (kCount == count && !kHalf) { WGMMA_AS("bf16", n, count, inputs); }

// Starts c[64, 2 * kCount] += a[64, 16] @ b. Each warp has 16 rows of a and c, laid out as for Mma.
// b is in shared memory with its depth last.
template <typename T, int kCount>
DEVICE void Wgmma(float (&c)[kCount], const uint32_t (&a)[4], uint64_t b) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
  WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
  WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
  WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
  WGMMA(256, 128, "{%128, %129, %130, %131}, %132")
}
// clang-format on

}  // namespace paddle_ext
