// x_grad = dy @ W^T on fp8 tensor cores. Both operands are rounded to e4m3, whose largest value is
// 448, after scaling that brings them into its range:
//
//   c[n] = the largest |scale| of channel n      W8[k, n] = e4m3(q[k, n] * (scale / c[n] * up))
//   p[m] = the largest |dy[m, n] * c[n]|         dy8[m, n] = e4m3(dy[m, n] * c[n] * (448 / p[m]))
//
//   x_grad[m, k] = T(p[m] / (448 * up) * the sum over n of dy8[m, n] * W8[k, n])
//
// `up` is the power of two that takes the largest level to 256. With int4 and one scale a channel,
// W8 is therefore exact. NaN or Inf in a row of dy makes all of that row of x_grad NaN.
#pragma once

#include "common/gemm.h"
#include "weight_only/layout.h"

namespace paddle_ext::weight_only {

struct Fp8Grad {
  static constexpr float kLargest = 448;

  PackedWeight weight;
  int64_t m;
  const void* dy;
  void* out;
  bool accumulate;  // Adds to what out holds.

  HOST_DEVICE float up() const { return 512 >> weight.bits; }

  // Peaks are found among the bits of magnitudes, where NaN is the largest. They start from 2^-100,
  // so that a division by one is finite.
  static constexpr uint32_t kLeastPeak = 27u << 23;
  static HOST_DEVICE uint32_t Peak(uint32_t peak, float value) {
    const uint32_t bits = BitCast<uint32_t>(value) & 0x7fffffffu;
    return bits > peak ? bits : peak;
  }

  HOST_DEVICE float LevelFactor(float scale, float channel_peak) const {
    return scale / channel_peak * up();
  }
  HOST_DEVICE float RowScale(float row_peak) const { return row_peak / (kLargest * up()); }

  // Whether this beats the 16-bit kernel. On an H100 the GEMM saves 40% of its time. The roundings
  // cost their bytes and their launches, here in the multiply-adds whose saving pays for them.
  bool IsFasterOn(const Gpu& gpu) const {
    constexpr double kByteCost = 370, kLaunchCostPerSm = 6e7;
    const double rows = m, k = weight.k, n = weight.n,
                 weight_bytes = (1 + weight.bits / 8.0) * k * n;
    const double scaling_bytes = Fp8Gemm::ScalesRows(gpu) ? 0 : 4 * rows * k;
    const double cost =
        kByteCost * (3 * rows * n + weight_bytes + scaling_bytes) + kLaunchCostPerSm * gpu.sm_count;
    return gpu.arch >= 89 && rows * k * n > cost && Max(m, Max(weight.k, weight.n)) <= INT32_MAX;
  }
};

// The workspace on a GPU. W8 is made in panels of `panel_k` rows.
struct Fp8Workspace {
  int64_t panel_k, sums_rows;
  uint16_t* sums = nullptr;  // See Fp8Gemm.
  uint8_t *cublas, *dy8, *weight8;
  float *channel_peaks, *row_scales, *ones;

  Fp8Workspace(const Fp8Grad& grad, Arena& arena) {
    const int64_t k = grad.weight.k, n = grad.weight.n;
    panel_k = Min(k, RoundUp(CeilDiv(k, CeilDiv(k * n, 128 << 20)), 256));
    cublas = arena.Take<uint8_t>(kGemmWorkspaceBytes);
    dy8 = arena.Take<uint8_t>(grad.m * n), weight8 = arena.Take<uint8_t>(panel_k * n);
    channel_peaks = arena.Take<float>(n), row_scales = arena.Take<float>(grad.m);
    ones = arena.Take<float>(panel_k);
    sums_rows = Clamp((16 << 20) / panel_k, 1, grad.m);
    if (grad.accumulate) sums = arena.Take<uint16_t>(sums_rows * panel_k);
  }
};

inline const KernelName kFp8Kernel{"round to fp8, cuBLASLt"};

inline Choice Choose(const Fp8Grad& grad, const Gpu&) {
  Arena arena;
  [[maybe_unused]] const Fp8Workspace workspace(grad, arena);
  return {kFp8Kernel, arena.bytes()};
}

void RunOnCpu(const Fp8Grad& grad);
Status Launch(const Fp8Grad& grad, const Queue& queue);

}  // namespace paddle_ext::weight_only
