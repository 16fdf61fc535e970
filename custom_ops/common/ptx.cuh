// Wrappers for PTX instructions: asynchronous copies, barriers, clusters and dependent launches.
// The Hopper instructions compile to nothing on older GPUs, whose plans never ask for them.
#pragma once

#include "common/gpu.h"

#if __CUDA_ARCH__ >= 900
#define HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define HOPPER_ASM(...)
#endif

namespace paddle_ext {

DEVICE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Tells the compiler that a warp agrees on `value`, so that it may use uniform registers.
DEVICE int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Starts a copy of kBytes to shared memory, of which `valid_bytes` are read and the rest are zero.
template <int kBytes>
DEVICE void CopyAsync(void* to, const void* from, int valid_bytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(from), "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)),
                 "l"(from), "n"(kBytes), "r"(valid_bytes)
                 : "memory");
  }
}

// The same for all the bytes or, without a read, for none.
template <int kBytes>
DEVICE void CopyAsyncIf(bool valid, void* to, const void* from) {
#define COPY(level)                                                                        \
  asm volatile(                                                                            \
      "{ .reg .pred skip; setp.eq.b32 skip, %2, 0;\n"                                      \
      "cp.async." level ".shared.global [%0], [%1], %3, skip; }" ::"r"(SharedAddress(to)), \
      "l"(from), "r"(int{valid}), "n"(kBytes)                                              \
      : "memory")
  if constexpr (kBytes == 16) {
    COPY("cg");
  } else {
    COPY("ca");
  }
#undef COPY
}

// The L2 cache policy for data that is read only once: evict first.
DEVICE uint64_t CachePolicy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// Loads 16 bytes of global memory that nothing will read again.
DEVICE uint4 LoadOnce(const void* from) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(CachePolicy(true)));
  return value;
}

// Each starts to bring global memory into L2. Only a kernel that starts early has a use for them.
DEVICE void PrefetchLine(const void* from) { HOPPER_ASM("prefetch.global.L2 [%0];" ::"l"(from)); }
DEVICE void PrefetchBytes(const void* from, unsigned bytes) {
  HOPPER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// The block's last threads take the line at `first` and those below it, in rows of `stride`.
template <typename T>
DEVICE void PrefetchColumn(const T* first, unsigned rows, unsigned stride) {
#pragma unroll 1
  for (unsigned row = blockDim.x - 1 - threadIdx.x; row < rows; row += blockDim.x) {
    PrefetchLine(first + uint64_t{row} * stride);
  }
}

// CopyAsync<16> with a CachePolicy.
DEVICE void CopyAsync(void* to, const void* from, int valid_bytes, uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(SharedAddress(to)),
      "l"(from), "r"(valid_bytes), "l"(policy)
      : "memory");
}

// One predicated store to global memory. From an `if`, the compiler makes a branch and two stores.
DEVICE void StoreIf(bool condition, void* to, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int{condition}),
               "l"(to), "r"(value.x), "r"(value.y));
}

DEVICE void StoreIf(bool condition, float* to, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{condition}),
      "l"(to), "f"(value)
      : "memory");
}

DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending>
DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A barrier for `threads` threads of the block, in whole warps. Id 0 is __syncthreads().
DEVICE void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void LetNextKernelStart() { HOPPER_ASM("griddepcontrol.launch_dependents;"); }
DEVICE void WaitForPreviousKernel() { HOPPER_ASM("griddepcontrol.wait;" :: : "memory"); }

// Publishes this block's freshly initialized Mbarriers, and waits for the cluster's.
DEVICE void SyncClusterAfterInit() {
  HOPPER_ASM(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" :: : "memory");
}

// A barrier for all the cluster's threads that have not exited, which also orders their accesses.
DEVICE void SyncCluster() {
  HOPPER_ASM(
      "barrier.cluster.arrive;\n"
      "barrier.cluster.wait;" :: : "memory");
}

// 0 on GPUs that have no clusters.
DEVICE unsigned ClusterSize() {
  unsigned size = 0;
  HOPPER_ASM("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

DEVICE unsigned RankInCluster() {
  unsigned rank = 0;
  HOPPER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// An mbarrier. Its phase ends when all arrivals and all expected bytes have come.
struct Mbarrier {
  uint64_t state;

  DEVICE void Init(int arrivals) {
    HOPPER_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)),
               "r"(arrivals) : "memory");
  }

  DEVICE void Arrive() {
    HOPPER_ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  // Arrives when the copies that this thread has started with CopyAsync have landed. Without
  // `noinc` this would not count as an arrival, but synccheck takes it for one.
  DEVICE void ArriveAfterCopies() {
    HOPPER_ASM(
        "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  DEVICE void ArriveAndExpect(int bytes) {
    HOPPER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
               "r"(bytes) : "memory");
  }

  DEVICE void Wait(int parity) {
    HOPPER_ASM(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(SharedAddress(this)),
        "r"(parity) : "memory");
  }
};

// The address of `pointer` in the shared memory of block `rank` of the cluster.
DEVICE uint32_t AddressInBlock(int rank, const void* pointer) {
  uint32_t address = SharedAddress(pointer);
  HOPPER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Writes four floats to an address from AddressInBlock.
DEVICE void StoreInCluster(uint32_t to, const float* values) {
  HOPPER_ASM("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(values[0]),
             "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

// Writes `value` to block `rank`'s copy of `slot`, and counts its bytes on that copy of `barrier`.
template <typename A>
DEVICE void SendToBlock(int rank, A* slot, A value, Mbarrier* barrier) {
  const uint32_t to = AddressInBlock(rank, slot), counter = AddressInBlock(rank, barrier);
  if constexpr (sizeof(A) == 4) {
    HOPPER_ASM(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
        "f"(value), "r"(counter) : "memory");
  } else {
    HOPPER_ASM(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(to),
        "d"(value), "r"(counter) : "memory");
  }
}

// The sum over each aligned run of `lanes` lanes, a power of two. All of them get the same bits.
template <typename A>
DEVICE A WarpSum(A value, int lanes = kWarp) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < lanes) value += __shfl_xor_sync(~0u, value, step);
  }
  return value;
}

// The inclusive prefix sum over the lanes of a warp.
DEVICE int WarpInclusiveSum(int value) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const int below = __shfl_up_sync(~0u, value, gap);
    if (threadIdx.x % kWarp >= gap) value += below;
  }
  return value;
}

}  // namespace paddle_ext
