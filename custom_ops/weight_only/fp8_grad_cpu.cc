// The fp8 gradient (fp8_grad.h) on the CPU, with the e4m3 values held in fp32. It is no faster than
// the 16-bit gradient. It shows what the GPU's rounding does to a model.
#include <cmath>
#include <vector>

#include "common/parallel.h"
#include "weight_only/fp8_grad.h"

namespace paddle_ext::weight_only {
namespace {

// Rounds a value within e4m3's range to nearest, ties to even. The addend's last place is that of
// the result: three bits below the value's first, and 2^-9 at the least.
float RoundToE4m3(float value) {
  const float power = BitCast<float>(BitCast<uint32_t>(value) & 0x7f800000u);
  const float addend = (power < 0x1p-6f ? 0x1p-6f : power) * 0x1.8p20f;
  return value + addend - addend;
}

// Writes 64 rows of W8, from `first_k` on, as [n, 64].
template <typename T, int kBits>
void RoundWeight(const Fp8Grad& grad, const float* channel_peaks, int64_t first_k, float* out) {
  using L = Layout<kBits>;
  const PackedWeight& weight = grad.weight;
  const T* scales = static_cast<const T*>(weight.scale);
  for (int64_t n = 0; n < weight.n; ++n, out += kTileDepth) {
    for (int k = 0; k < kTileDepth; k += L::kPieceDepth) {
      const T scale = scales[weight.ScaleRow(first_k + k) * weight.n + n];
      const float factor = grad.LevelFactor(Widen(scale), channel_peaks[n]);
      uint32_t piece[4];
      memcpy(piece, weight.codes + L::PieceOffset(first_k + k, n, weight.k), kPieceBytes);
      for (int i = 0; i < L::kPieceDepth; ++i) out[k + i] = L::Level(piece, i) * factor;
    }
    for (int k = 0; k < kTileDepth; ++k) out[k] = RoundToE4m3(out[k]);
  }
}

template <typename T, int kBits>
void Run(const Fp8Grad& grad) {
  const int64_t m = grad.m, k = grad.weight.k, n = grad.weight.n;
  std::vector<float> channel_peaks(n), row_scales(m), dy8(m * n);
  for (int64_t i = 0; i < n; ++i) {
    const T* scales = static_cast<const T*>(grad.weight.scale) + i;
    uint32_t peak = Fp8Grad::kLeastPeak;
    for (int64_t row = 0; row < grad.weight.scale_rows(); ++row)
      peak = grad.Peak(peak, Widen(scales[row * n]));
    channel_peaks[i] = BitCast<float>(peak);
  }
  ParallelForEach(m, n, [&](int64_t row) {
    const T* dy = static_cast<const T*>(grad.dy) + row * n;
    float* out = &dy8[row * n];
    uint32_t peak = Fp8Grad::kLeastPeak;
    for (int64_t i = 0; i < n; ++i)
      peak = grad.Peak(peak, out[i] = Widen(dy[i]) * channel_peaks[i]);
    const float factor = Fp8Grad::kLargest / BitCast<float>(peak);
    for (int64_t i = 0; i < n; ++i) out[i] *= factor;  // In a loop of its own, so never fused.
    for (int64_t i = 0; i < n; ++i) out[i] = RoundToE4m3(out[i]);
    row_scales[row] = grad.RowScale(BitCast<float>(peak));
  });
  ParallelFor(k / kTileDepth, kTileDepth * n, [&](int64_t begin, int64_t end) {
    std::vector<float> panel(n * kTileDepth), sums(m * kTileDepth);
    for (int64_t first = begin * kTileDepth; first < end * kTileDepth; first += kTileDepth) {
      RoundWeight<T, kBits>(grad, channel_peaks.data(), first, panel.data());
      RunOnCpu(Gemm{Dtype::kFloat32,
                    m,
                    kTileDepth,
                    n,
                    {dy8.data(), n},
                    {panel.data(), kTileDepth},
                    sums.data(),
                    kTileDepth});
      for (int64_t row = 0; row < m; ++row) {
        T* out = static_cast<T*>(grad.out) + row * k + first;
        for (int i = 0; i < kTileDepth; ++i) {
          const float result = sums[row * kTileDepth + i] * row_scales[row];
          out[i] = Narrow<T>(grad.accumulate ? result + Widen(out[i]) : result);
        }
      }
    }
  });
}

}  // namespace

void RunOnCpu(const Fp8Grad& grad) {
  DispatchPacked(grad.weight, [&](auto type, auto bits) { Run<decltype(type), bits()>(grad); });
}

}  // namespace paddle_ext::weight_only
