// Dequantizing and quantizing int8 and int4 weights on the CPU.
#include "common/parallel.h"
#include "weight_only/cpu_decoder.h"
#include "weight_only/pack.h"

namespace paddle_ext::weight_only {
namespace {

// Writes the panel as [n, k]. The quicker way to round does not keep the sign of a zero.
template <typename T, int kBits, bool kSignedZeros = false>
void Dequantize(const PackedWeight& weight, const Panel& panel, float* out) {
  const auto store = [&](int octet, const Floats& values) ALWAYS_INLINE {
    *reinterpret_cast<UnalignedFloats*>(out + 8 * octet) = values;
  };
  for (int64_t n = panel.first_n; n < panel.first_n + panel.n; ++n) {
    const ChannelDecoder<T, kBits> decoder(weight, n);
    const int64_t end = panel.first_k + panel.k;
    const bool modest = !kSignedZeros && panel.k > 0 && decoder.IsModest(panel.first_k, end);
    for (int64_t k = panel.first_k; k < end; k += kLeastGroup, out += kLeastGroup) {
      modest ? decoder.template ForEachWeights<true>(k, store)
             : decoder.template ForEachWeights<false>(k, store);
    }
  }
}

template <typename T, int kBits>
void DequantizeRows(const WeightDequantize& job) {
  constexpr int kChannels = 16;
  const PackedWeight& weight = job.weight;
  ParallelForEach(weight.k / kTileDepth, kTileDepth * weight.n, [&](int64_t tile) {
    for (int64_t n = 0; n < weight.n; n += kChannels) {
      float block[kChannels][kTileDepth];
      Dequantize<T, kBits, true>(weight, {tile * kTileDepth, kTileDepth, n, kChannels}, block[0]);
      for (int k = 0; k < kTileDepth; ++k) {
        T* out = static_cast<T*>(job.out) + (tile * kTileDepth + k) * weight.n + n;
        for (int c = 0; c < kChannels; ++c) out[c] = Narrow<T>(block[c][k]);
      }
    }
  });
}

}  // namespace

template <int kBits>
Operand Format<kBits>::DequantizeOnCpu(int64_t matrix, const Panel& panel, float* out) const {
  DispatchHalf(dtype,
               [&](auto type) { Dequantize<decltype(type), kBits>(Matrix(matrix), panel, out); });
  return {out, panel.k, true};
}

template Operand Int8::DequantizeOnCpu(int64_t, const Panel&, float*) const;
template Operand Int4::DequantizeOnCpu(int64_t, const Panel&, float*) const;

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

}  // namespace paddle_ext::weight_only
