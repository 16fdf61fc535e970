// The fp8 gradient (fp8_grad.h) on a GPU: three kernels round the operands, and cuBLASLt multiplies
// them. It needs both with n as their dense axis.
//
//   FindChannelPeaks   a warp takes 8 channels
//   RoundRows          a block takes one row of dy, and holds it in registers between finding its
//                      peak and rounding it
//   RoundWeight        a thread takes one piece (layout.h) of each of 8 channels
//
// The first starts in order. The other two start early, and need only the first to have finished.
#include <cuda_fp8.h>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "weight_only/fp8_grad.h"

namespace paddle_ext::weight_only {
namespace {

// Eight e4m3 values, where value i is `value(i)` rounded to nearest.
// From sm_89 on, a pair takes one instruction. For older GPUs CUDA's header emulates it.
template <typename Value>
DEVICE uint2 RoundEight(Value value) {
  uint16_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] =
        __nv_cvt_float2_to_fp8x2({value(2 * i), value(2 * i + 1)}, __NV_SATFINITE, __NV_E4M3);
  }
  return BitCast<uint2>(pairs);
}

constexpr int kPeakThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kPeakThreads)
    FindChannelPeaks(Fp8Grad grad, Fp8Workspace workspace) {
  LetNextKernelStart();
  const PackedWeight& weight = grad.weight;
  const int64_t thread = int64_t{blockIdx.x} * kPeakThreads + threadIdx.x, n = thread / kWarp * 8;
  if (thread < workspace.panel_k) workspace.ones[thread] = 1;
  if (n >= weight.n) return;
  uint32_t peaks[8] = {};
  const int rows = weight.scale_rows();
#pragma unroll 4
  for (int row = threadIdx.x % kWarp; row < rows; row += kWarp) {
    const auto scales =
        Vector<T, 8>::Load(static_cast<const T*>(weight.scale) + row * weight.n + n);
#pragma unroll
    for (int c = 0; c < 8; ++c) peaks[c] = Fp8Grad::Peak(peaks[c], scales[c]);
  }
  const auto whole = Vector<float, 8>::From([&](int c) {
    return BitCast<float>(max(__reduce_max_sync(~0u, peaks[c]), Fp8Grad::kLeastPeak));
  });
  if (threadIdx.x % kWarp == 0) whole.Store(workspace.channel_peaks + n);
}

constexpr int kHeld = 4, kMostThreads = 1024;  // A thread holds this many vectors of its row.

template <typename T>
__global__ void __launch_bounds__(kMostThreads) RoundRows(Fp8Grad grad, Fp8Workspace workspace) {
  __shared__ uint32_t peaks[kMostThreads / kWarp];
  const int64_t row = blockIdx.x;
  const unsigned vectors = grad.weight.n / 8;
  const auto* dy = static_cast<const Vector<T, 8>*>(grad.dy) + row * vectors;
  uint2* out = reinterpret_cast<uint2*>(workspace.dy8) + row * vectors;
  const auto scaled = [&](const Vector<T, 8>& values, unsigned index) {
    const auto channel_peaks = Vector<float, 8>::Load(workspace.channel_peaks + 8 * index);
    return Vector<float, 8>::From([&](int i) { return values[i] * channel_peaks[i]; });
  };
  // Calls body(scaled values, index) for each of the thread's vectors. Those of a row that is too
  // long to hold are read each time.
  Vector<T, 8> held[kHeld];
  const auto for_each = [&](auto body) {
#pragma unroll
    for (unsigned j = 0, index = threadIdx.x; j < kHeld; ++j, index += blockDim.x) {
      if (index < vectors) body(scaled(held[j], index), index);
    }
    for (unsigned index = threadIdx.x + kHeld * blockDim.x; index < vectors; index += blockDim.x) {
      body(scaled(dy[index], index), index);
    }
  };
#pragma unroll
  for (unsigned j = 0; j < kHeld; ++j) {
    held[j] = BitCast<Vector<T, 8>>(LoadOnce(dy + min(threadIdx.x + j * blockDim.x, vectors - 1)));
  }
  WaitForPreviousKernel();
  LetNextKernelStart();

  uint32_t peak = Fp8Grad::kLeastPeak;
  for_each([&](const Vector<float, 8>& values, unsigned) {
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = Fp8Grad::Peak(peak, values[i]);
  });
  peak = __reduce_max_sync(~0u, peak);
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) peaks[threadIdx.x / kWarp] = peak;
  __syncthreads();
  const float row_peak =
      BitCast<float>(__reduce_max_sync(~0u, lane < blockDim.x / kWarp ? peaks[lane] : 0));

  if (threadIdx.x == 0) workspace.row_scales[row] = grad.RowScale(row_peak);
  const float factor = Fp8Grad::kLargest / row_peak;
  for_each([&](const Vector<float, 8>& values, unsigned index) {
    out[index] = RoundEight([&](int i) { return values[i] * factor; });
  });
}

constexpr int kWeightThreads = 128;

// Writes the rows of W8 from `first_k` on. Neighbouring lanes take the rest of the same tiles.
template <typename T, int kBits>
__global__ void __launch_bounds__(kWeightThreads)
    RoundWeight(Fp8Grad grad, Fp8Workspace workspace, int64_t first_k, int64_t threads) {
  // The GEMM follows this kernel, which therefore must not end before RoundRows.
  if (blockIdx.x == gridDim.x - 1) WaitForPreviousKernel();
  const int64_t index = int64_t{blockIdx.x} * kWeightThreads + threadIdx.x;
  if (index >= threads) return;
  using L = Layout<kBits>;
  constexpr int kPieces = kTileDepth / L::kPieceDepth;
  const PackedWeight& weight = grad.weight;
  const int64_t across = weight.n / 8, n = index / kPieces % across * 8;
  const int64_t row = index / kPieces / across * kTileDepth + index % kPieces * L::kPieceDepth;
  const T* scale_row =
      static_cast<const T*>(weight.scale) + weight.ScaleRow(first_k + row) * weight.n;
  const auto scales = Vector<T, 8>::Load(scale_row + n);
  const auto channel_peaks = Vector<float, 8>::Load(workspace.channel_peaks + n);
  Integers<uint32_t, 4> codes[8];
  float factors[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    codes[c] = codes[c].Load(weight.codes + L::PieceOffset(first_k + row, n + c, weight.k));
  }
#pragma unroll
  for (int c = 0; c < 8; ++c) factors[c] = grad.LevelFactor(scales[c], channel_peaks[c]);
  uint2* out = reinterpret_cast<uint2*>(workspace.weight8 + row * weight.n + n);
#pragma unroll
  for (int i = 0; i < L::kPieceDepth; ++i) {
    out[i * across] = RoundEight([&](int c) { return L::Level(codes[c].at, i) * factors[c]; });
  }
}

}  // namespace

Status Launch(const Fp8Grad& grad, const Queue& queue) {
  Arena arena(queue.workspace);
  const Fp8Workspace workspace(grad, arena);
  const int64_t k = grad.weight.k, n = grad.weight.n;
  return DispatchPacked(grad.weight, [&](auto type, auto bits) -> Status {
    using T = decltype(type);
    const Grid peaks{CeilDiv(Max(n / 8 * kWarp, workspace.panel_k), kPeakThreads), kPeakThreads};
    RETURN_IF_ERROR(LaunchKernel(FindChannelPeaks<T>, peaks, queue, grad, workspace));
    const int row_threads = Min(RoundUp(CeilDiv(n, 8 * kHeld), kWarp), kMostThreads);
    RETURN_IF_ERROR(LaunchKernel(RoundRows<T>, {grad.m, row_threads, 0, 1, Start::kEarly}, queue,
                                 grad, workspace));
    for (int64_t first = 0; first < k; first += workspace.panel_k) {
      const int64_t count = Min(workspace.panel_k, k - first),
                    threads = count / Layout<bits()>::kPieceDepth * n / 8;
      const Grid grid{CeilDiv(threads, kWeightThreads), kWeightThreads, 0, 1,
                      first ? Start::kInOrder : Start::kEarly};
      RETURN_IF_ERROR(
          LaunchKernel(RoundWeight<T, bits()>, grid, queue, grad, workspace, first, threads));
      const Fp8Gemm gemm{grad.weight.dtype,
                         grad.m,
                         count,
                         n,
                         workspace.dy8,
                         workspace.weight8,
                         workspace.row_scales,
                         workspace.ones,
                         static_cast<T*>(grad.out) + first,
                         k,
                         workspace.sums,
                         workspace.sums_rows};
      RETURN_IF_ERROR(Launch(gemm, queue));
    }
    return {};
  });
}

}  // namespace paddle_ext::weight_only
