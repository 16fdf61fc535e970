// FastDeploy's 2-bit weight formats. docs/formats.md describes the bits.
#pragma once

#include "fused/plan.h"

namespace paddle_ext {

enum class WintxFormat { kInt2, kInt25 };

inline constexpr int kWintxGroup = 64;  // Rows of one column that share a scale.

HOST_DEVICE constexpr int PackedRowsPerGroup(WintxFormat format) {
  return format == WintxFormat::kInt2 ? 16 : 10;
}

// A stack of packed [groups * 64, columns] matrices. int2.5 has only `zipped` and `super_scale`.
struct WintxWeight {
  WintxFormat format;
  Dtype dtype;
  int64_t batch, groups, columns;
  // Entry b's nibbles in local_scale start at b * nibble_stride: `groups` when they run on across
  // the batch, or that rounded up to even when each entry starts a fresh byte.
  int64_t nibble_stride;
  const void* zipped;
  const uint8_t* local_scale;
  const float *code_scale, *code_zp;
  const void* super_scale;
  int64_t stride = columns, first_nibble = 0;  // They differ in a Block.

  // Part of a single matrix.
  WintxWeight Block(const Panel& panel) const {
    const int64_t group = panel.first_k / kWintxGroup, n = panel.first_n;
    const bool int2 = format == WintxFormat::kInt2;
    WintxWeight block = *this;
    block.groups = panel.k / kWintxGroup, block.columns = panel.n, block.first_nibble = group;
    block.zipped = Advance(zipped, group * PackedRowsPerGroup(format) * stride + n,
                           int2 ? Dtype::kUInt8 : Dtype::kInt16);
    block.super_scale = Advance(super_scale, n, dtype);
    if (int2) block.local_scale += n, block.code_scale += n, block.code_zp += n;
    return block;
  }

  // For a group that counts across the batch.
  HOST_DEVICE int64_t Nibble(int64_t entry, int64_t group) const {
    return first_nibble + group + entry * (nibble_stride - groups);
  }
};

struct WinxUnzip : WintxWeight {
  void* out;  // [batch, groups * 64, columns]
};

struct WintxGemm : Product {
  WintxWeight weight;
};

inline Choice Choose(const WinxUnzip& unzip, const Gpu&) {
  return {unzip.columns % 8 == 0 ? "unzip, 8 columns a thread" : "unzip, 1 column a thread"};
}

inline ProductPlan Plan(const WintxGemm& gemm, const Gpu& gpu) {
  const bool slowest = gemm.backward && gemm.weight.format == WintxFormat::kInt2;
  return Plan(gemm, slowest ? DecodeCost{120, 160, 1280} : DecodeCost{90, 130, 1792}, gpu);
}

inline Choice Choose(const WintxGemm& gemm, const Gpu& gpu) {
  return Choose(gemm, Plan(gemm, gpu), gpu);
}

void RunOnCpu(const WinxUnzip& unzip);
void RunOnCpu(const WintxGemm& gemm);

Status Launch(const WinxUnzip& unzip, const Queue& queue);
Status Launch(const WintxGemm& gemm, const Queue& queue);
Status LaunchInt2(const WintxGemm& gemm, const ProductPlan& plan, const Queue& queue);
Status LaunchInt25(const WintxGemm& gemm, const ProductPlan& plan, const Queue& queue);

}  // namespace paddle_ext
