// W[k, n] = T((q[k, n] - z[k / group, n]) * scale[k / group, n]) from Paddle's packed layout
// (layout.h).
//
// Both kernels load whole 16-byte pieces and store whole 16-byte vectors. One writes a panel as
// [n, k], the order of the pieces, for cuBLAS to read. The other writes [k, n] for the user.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "weight_only/weight_only.h"

namespace paddle_ext::weight_only {
namespace {

constexpr int kChannels = 8;

// A thread's share in both kernels: the pieces that hold row k of kChannels channels from n on.
template <typename T, int kBits>
struct Pieces {
  Integers<uint32_t, 4> codes[kChannels];
  Vector<T, kChannels> scale;
  Integers<int8_t, kChannels> zero_point = {};

  DEVICE Pieces(const PackedWeight& weight, int64_t k, int64_t n) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      codes[c] = codes[c].Load(weight.codes + Layout<kBits>::PieceOffset(k, n + c, weight.k));
    }
    const int64_t group = weight.ScaleRow(k) * weight.n + n;
    scale = scale.Load(static_cast<const T*>(weight.scale) + group);
    if (weight.zero_point) zero_point = zero_point.Load(weight.zero_point + group);
  }

  DEVICE float At(int i, int channel) const {
    return Layout<kBits>::Level(codes[channel].at, i, zero_point.at[channel]) * scale[channel];
  }
};

// A thread takes 8 values of k from each of its channels. The lanes that share a piece all load it.
template <typename T, int kBits>
struct DequantizePanel {
  PackedWeight weight;
  Panel panel;
  T* out;

  DEVICE void operator()(uint32_t index) const {
    const uint32_t octets = panel.k / 8, row = index / octets * kChannels, octet = index % octets;
    Pieces<T, kBits> pieces(weight, panel.first_k + octet * 8, panel.first_n + row);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (uint32_t& word : pieces.codes[c].at)
        word >>= octet % Layout<kBits>::kPieceOctets * kBits;
      Vector<T, 8>::From([&](int i) {
        return pieces.At(i, c);
      }).Store(out + (row + c) * panel.k + octet * 8);
    }
  }
};

// A thread takes one piece of each of its channels, and neighbouring lanes the rest of those tiles.
template <typename T, int kBits>
struct DequantizeRows {
  WeightDequantize job;

  DEVICE void operator()(int64_t index) const {
    using L = Layout<kBits>;
    constexpr int kPieces = kTileDepth / L::kPieceDepth;
    const PackedWeight& weight = job.weight;
    const int64_t across = weight.n / kChannels, n = index / kPieces % across * kChannels;
    const int64_t k = index / kPieces / across * kTileDepth + index % kPieces * L::kPieceDepth;
    const Pieces<T, kBits> pieces(weight, k, n);
#pragma unroll
    for (int i = 0; i < L::kPieceDepth; ++i) {
      Vector<T, kChannels>::From([&](int c) {
        return pieces.At(i, c);
      }).Store(static_cast<T*>(job.out) + (k + i) * weight.n + n);
    }
  }
};

}  // namespace

template <int kBits>
Status Format<kBits>::LaunchDequantize(const Panel& panel, void* out, Operand* operand,
                                       const Queue& queue) const {
  *operand = {out, panel.k, true};
  return DispatchHalf(dtype, [&](auto type) {
    using T = decltype(type);
    return LaunchForEach(panel.n / kChannels * panel.k / 8, queue,
                         DequantizePanel<T, kBits>{*this, panel, static_cast<T*>(out)});
  });
}

template Status Int8::LaunchDequantize(const Panel&, void*, Operand*, const Queue&) const;
template Status Int4::LaunchDequantize(const Panel&, void*, Operand*, const Queue&) const;

Status Launch(const WeightDequantize& job, const Queue& queue) {
  return DispatchPacked(job.weight, [&](auto type, auto bits) {
    return LaunchForEach(job.weight.bytes() / (kChannels * kPieceBytes), queue,
                         DequantizeRows<decltype(type), bits()>{job});
  });
}

}  // namespace paddle_ext::weight_only
