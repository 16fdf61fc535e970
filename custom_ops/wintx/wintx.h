// FastDeploy's 2-bit weight formats. docs/formats.md describes the bits.
#pragma once

#include "quantized_gemm/kernel.h"

namespace paddle_ext::wintx {

using quantized_gemm::Dots;
using quantized_gemm::FormatCost;
using quantized_gemm::Panel;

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
  int64_t stride = columns, first_nibble = 0;  // Only Block() sets other values.

  quantized_gemm::WeightSizes sizes() const { return {groups * kWintxGroup, columns}; }
  void SetScales(const void* data) { super_scale = data; }
  void SetMatrices(int64_t count) { batch = count, nibble_stride = RoundUp(groups, 2); }

  // Part of one matrix.
  WintxWeight Block(const Panel& panel, int64_t matrix = 0) const {
    const int64_t group = panel.first_k / kWintxGroup, n = panel.first_n;
    const int64_t column = matrix * stride + n;
    const bool int2 = format == WintxFormat::kInt2;
    WintxWeight block = *this;
    block.batch = 1, block.groups = panel.k / kWintxGroup, block.columns = panel.n;
    block.first_nibble = matrix * nibble_stride + group;
    block.zipped =
        Advance(zipped, (matrix * groups + group) * PackedRowsPerGroup(format) * stride + n,
                int2 ? Dtype::kUInt8 : Dtype::kInt16);
    block.super_scale = Advance(super_scale, column, dtype);
    if (int2) block.local_scale += n, block.code_scale += column, block.code_zp += column;
    return block;
  }

  // The place of a group's local scale. Groups are numbered through the whole batch.
  HOST_DEVICE int64_t Nibble(int64_t entry, int64_t group) const {
    return first_nibble + group + entry * (nibble_stride - groups);
  }
};

struct WinxUnzip : WintxWeight {
  void* out;  // [batch, groups * 64, columns]
};

inline const KernelName kVectorUnzipKernel{"unzip, 8 columns a thread"},
    kScalarUnzipKernel{"unzip, 1 column a thread"};

inline Choice Choose(const WinxUnzip& unzip, const Gpu&) {
  return {unzip.columns % 8 == 0 ? kVectorUnzipKernel : kScalarUnzipKernel};
}

void RunOnCpu(const WinxUnzip& unzip);
Status Launch(const WinxUnzip& unzip, const Queue& queue);

// The formats of the quantized GEMM (quantized_gemm/kernel.h). The first two have the plain
// layout, whose panels winx_unzip's kernels dequantize. int2.5's decoders read no stacks.
struct PlainLayout : WintxWeight {
  static constexpr bool kOnlyStacks = false, kDotsOnCpu = true;

  Operand DequantizeOnCpu(int64_t matrix, const Panel& panel, float* out) const;
  void DotOnCpu(int64_t matrix, const Panel& panel, const Dots& dots) const;

  Status LaunchDequantize(const Panel& panel, void* out, Operand* operand,
                          const Queue& queue) const;
};

template <typename Tile>
class Int2Forward;
template <typename Tile>
class Int2Backward;
template <typename Tile>
class Int2Reader;
template <typename Tile>
class Int25Forward;
template <typename Tile>
class Int25Backward;
template <typename Tile>
class Int25Reader;
template <typename Tile>
class InterleavedForward;
template <typename Tile>
class InterleavedBackward;
template <typename Tile>
class InterleavedReader;

struct Int2 : PlainLayout {
  static constexpr FormatCost Cost(bool backward) {
    return backward ? FormatCost{4, 3, 168} : FormatCost{3, 2.25f, 121, kWintxGroup, true};
  }

  template <typename Tile>
  using Decoder = std::conditional_t<Tile::kBackward, Int2Backward<Tile>, Int2Forward<Tile>>;
  template <typename Tile>
  using Reader = Int2Reader<Tile>;
};

struct Int25 : PlainLayout {
  static constexpr FormatCost Cost(bool) { return {4, 3, 130, kWintxGroup, true}; }

  template <typename Tile>
  using Decoder = std::conditional_t<Tile::kBackward, Int25Backward<Tile>, Int25Forward<Tile>>;
  template <typename Tile>
  using Reader = Int25Reader<Tile>;
};

// A stack of int2 matrices as FastDeploy holds its experts, with interleaved bytes and shuffled
// rows.
struct InterleavedInt2 : WintxWeight {
  static constexpr bool kOnlyStacks = true, kDotsOnCpu = false;
  static constexpr FormatCost Cost(bool backward) { return Int2::Cost(backward); }

  Operand DequantizeOnCpu(int64_t matrix, const Panel& panel, float* out) const;

  template <typename Tile>
  using Decoder =
      std::conditional_t<Tile::kBackward, InterleavedBackward<Tile>, InterleavedForward<Tile>>;
  template <typename Tile>
  using Reader = InterleavedReader<Tile>;
};

}  // namespace paddle_ext::wintx
