// Paddle's int8 and int4 weights as formats of the quantized GEMM, and conversions to and from
// them.
#pragma once

#include "quantized_gemm/kernel.h"
#include "weight_only/layout.h"

namespace paddle_ext::weight_only {

using quantized_gemm::FormatCost;
using quantized_gemm::Panel;

// See quantized_gemm/kernel.h. A dequantized panel is stored as [n, k], the order of the codes.
template <int kBits>
struct Format : PackedWeight {
  static constexpr bool kOnlyStacks = false, kDotsOnCpu = true;

  static constexpr FormatCost Cost(bool backward) {
    const int cycles = kBits == 4 ? (backward ? 68 : 63) : (backward ? 80 : 94);
    return {kBits + 1, kBits == 4 ? 4.5f : 7.5f, cycles, 4 * Layout<kBits>::kPieceDepth, false,
            true};
  }

  quantized_gemm::WeightSizes sizes() const { return {k, n}; }
  Operand DequantizeOnCpu(int64_t matrix, const Panel& panel, float* out) const;
  void DotOnCpu(int64_t matrix, const Panel& panel, const quantized_gemm::Dots& dots) const;
  Status LaunchDequantize(const Panel& panel, void* out, Operand* operand,
                          const Queue& queue) const;

  template <typename Tile, bool kZeroPoints = false>
  class Decoder;
  template <typename Tile, bool kZeroPoints = false>
  class Reader;
};

// The format of a weight that has zero points. Only the fused mainloops need a type for that; the
// other kernels look at the pointer.
template <int kBits>
struct Asymmetric : Format<kBits> {
  template <typename Tile>
  using Decoder = typename Format<kBits>::template Decoder<Tile, true>;
  template <typename Tile>
  using Reader = typename Format<kBits>::template Reader<Tile, true>;
};

using Int8 = Format<8>;
using Int4 = Format<4>;

template <typename Body>
void VisitFormat(const PackedWeight& weight, Body body) {
  weight.bits == 8 ? body(Int8{weight}) : body(Int4{weight});
}

struct WeightDequantize {
  PackedWeight weight;
  void* out;  // [k, n]
};

struct WeightQuantize {
  const void* x;  // [k, n]
  PackedWeight weight;
  bool arch70;
};

struct ConvertArch70 {
  const uint8_t* arch70_codes;
  PackedWeight weight;
};

inline const KernelName kDequantizeKernel{"dequantize"}, kQuantizeKernel{"quantize"},
    kRepackKernel{"repack"};

inline Choice Choose(const WeightDequantize&, const Gpu&) { return {kDequantizeKernel}; }
inline Choice Choose(const WeightQuantize&, const Gpu&) { return {kQuantizeKernel}; }
inline Choice Choose(const ConvertArch70&, const Gpu&) { return {kRepackKernel}; }

void RunOnCpu(const WeightDequantize& job);
void RunOnCpu(const WeightQuantize& job);
void RunOnCpu(const ConvertArch70& job);

Status Launch(const WeightDequantize& job, const Queue& queue);
Status Launch(const WeightQuantize& job, const Queue& queue);
Status Launch(const ConvertArch70& job, const Queue& queue);

}  // namespace paddle_ext::weight_only
