// Weight-only products on the CPU. Threads share out the result's columns. Each dequantizes blocks
// of the weight that fit its cache into fp32, and multiplies them with BLAS.
#include <vector>

#include "common/parallel.h"
#include "weight_only/pack.h"

namespace paddle_ext {
namespace {

// Writes the panel as [channels, depth]. The values are rounded to T, as on the GPU.
template <typename T, int kBits>
void Dequantize(const PackedWeight& weight, const Panel& panel, float* out) {
  using L = Layout<kBits>;
  for (int64_t n = panel.first_channel; n < panel.first_channel + panel.channels; ++n) {
    for (int64_t k = panel.first_k; k < panel.first_k + panel.depth; k += kTileDepth) {
      const float scale = Widen(static_cast<T*>(weight.scale)[weight.ScaleRow(k) * weight.n + n]);
      const uint8_t* piece = weight.codes + L::PieceOffset(k, n, weight.k);
      for (int p = 0; p < kTileDepth / L::kPieceDepth; ++p, piece += kPieceBytes) {
        // As 16-bit units a piece is in the order of k, with one octet in each field.
        uint16_t units[8];
        memcpy(units, piece, kPieceBytes);
        for (int octet = 0; octet < L::kPieceOctets; ++octet, out += 8) {
#pragma omp simd
          for (int i = 0; i < 8; ++i) {
            const int level = (int{units[i]} >> octet * kBits & L::kMask) - L::kZero;
            out[i] = Widen(Narrow<T>(level * scale));
          }
        }
      }
    }
  }
}

template <typename T, int kBits>
void Multiply(const WeightOnlyGemm& gemm) {
  const int64_t depth = gemm.depth(), step = gemm.m < 64 ? kTileDepth : 4 * kTileDepth;
  std::vector<float> in(gemm.m * depth);
  ParallelForEach(in.size(), 1,
                  [&](int64_t i) { in[i] = Widen(static_cast<const T*>(gemm.in)[i]); });

  const int64_t tiles = CeilDiv(gemm.width(), kTileDepth);
  ParallelFor(tiles, kTileDepth * depth, [&](int64_t begin, int64_t end) {
    std::vector<float> panel(step * depth), sums(gemm.m * step);
    const int64_t last = Min(end * kTileDepth, gemm.width());
    for (int64_t first = begin * kTileDepth; first < last; first += step) {
      const int64_t width = Min(step, last - first);
      Dequantize<T, kBits>(gemm.weight, Panel::Of(gemm, first, width), panel.data());
      const Gemm narrow = PanelProduct(gemm, first, width, panel.data());
      RunOnCpu(Gemm{
          Dtype::kFloat32, gemm.m, width, depth, {in.data(), depth}, narrow.b, sums.data(), width});
      const T* bias = static_cast<const T*>(narrow.bias);
      for (int64_t row = 0; row < gemm.m; ++row) {
        T* out = static_cast<T*>(narrow.out) + row * narrow.out_stride;
        for (int64_t i = 0; i < width; ++i) {
          out[i] = Narrow<T>(sums[row * width + i] + (bias ? Widen(bias[i]) : 0));
        }
      }
    }
  });
}

template <typename T, int kBits>
void DequantizeRows(const WeightDequantize& job) {
  constexpr int kChannels = 16;
  const PackedWeight& weight = job.weight;
  ParallelForEach(weight.k / kTileDepth, kTileDepth * weight.n, [&](int64_t tile) {
    for (int64_t n = 0; n < weight.n; n += kChannels) {
      float block[kChannels][kTileDepth];
      Dequantize<T, kBits>(weight, {n, kChannels, tile * kTileDepth, kTileDepth}, block[0]);
      for (int k = 0; k < kTileDepth; ++k) {
        T* out = static_cast<T*>(job.out) + (tile * kTileDepth + k) * weight.n + n;
        for (int c = 0; c < kChannels; ++c) out[c] = Narrow<T>(block[c][k]);
      }
    }
  });
}

}  // namespace

void RunOnCpu(const WeightOnlyGemm& gemm) {
  DispatchPacked(gemm.weight,
                 [&](auto type, auto bits) { Multiply<decltype(type), bits()>(gemm); });
}

void RunOnCpu(const WeightDequantize& job) {
  DispatchPacked(job.weight,
                 [&](auto type, auto bits) { DequantizeRows<decltype(type), bits()>(job); });
}

void RunOnCpu(const WeightQuantize& job) {
  DispatchHalf(job.weight.dtype, [&](auto type) {
    using T = decltype(type);
    ParallelForEach(job.weight.scale_rows() * job.weight.n, kTileDepth, FindScale<T>{job});
    ParallelForEach(job.weight.bytes(), 8, QuantizeByte<T>{job});
  });
}

void RunOnCpu(const ConvertArch70& job) {
  ParallelForEach(job.weight.bytes(), 8, ConvertByte{job});
}

}  // namespace paddle_ext
