// Hopper's tensor memory accelerator (TMA). One thread starts the copy of a box, which is a
// rectangular part of a tensor, to shared memory. Elements outside the tensor arrive as zeros.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "common/ptx.cuh"

namespace paddle_ext {

// One axis of a tensor of 16-bit elements. The first axis is dense, and its stride is not read.
struct Axis {
  int64_t size, stride_bytes;
  int box;
};

template <int kRank>
Status MakeTensorMap(CUtensorMap* map, const void* data, const Axis (&axes)[kRank], bool swizzled) {
  // The driver's function is looked up at run time, so that our library loads on a machine without
  // a driver.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  if (!encode) return {"the NVIDIA driver is older than CUDA 12"};
  cuuint64_t sizes[kRank], strides[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size, strides[i] = axes[i].stride_bytes, box[i] = axes[i].box, steps[i] = 1;
  }
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), sizes,
             strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return {result == CUDA_SUCCESS ? nullptr : "the driver refused to describe a tensor for TMA"};
}

// Orders this thread's accesses of shared memory before TMA's later ones. A barrier must follow.
DEVICE void FenceBeforeTma() { HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }

DEVICE void PrefetchMap(const CUtensorMap& map) {
  HOPPER_ASM("prefetch.tensormap [%0];" ::"l"(&map));
}

// Each starts the copy of the box at these coordinates, and counts its bytes on `barrier`.
DEVICE void CopyBox(void* to, const CUtensorMap& map, int x, int y, Mbarrier* barrier) {
  HOPPER_ASM(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(SharedAddress(barrier)) : "memory");
}

DEVICE void CopyBox(void* to, const CUtensorMap& map, int x, int y, int z, Mbarrier* barrier,
                    uint64_t policy) {
  HOPPER_ASM(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(SharedAddress(barrier)), "l"(policy) : "memory");
}

// A stage of a pipeline of kStages stages, and the phase parity of that stage's barriers.
template <int kStages>
struct RingPosition {
  int stage = 0, parity = 0;

  DEVICE void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

}  // namespace paddle_ext
