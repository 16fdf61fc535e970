// W[k, n] = T(q[k, n] * scale[k / group, n]) from Paddle's packed layout (see layout.h).
//
// Both kernels load whole 16-byte pieces and store whole 16-byte vectors. One writes a panel with k
// last, which is how pieces run, for cuBLAS to read; the other writes [k, n] for the user. A
// product starts here too, and goes to the fused kernels or to panels.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "weight_only/weight_only.h"

namespace paddle_ext {
namespace {

constexpr int kChannels = 8;

// A thread's share in both kernels: the pieces that hold row k of kChannels channels from n on.
template <typename T, int kBits>
struct Pieces {
  Integers<uint32_t, 4> codes[kChannels];
  Vector<T, kChannels> scale;

  DEVICE Pieces(const PackedWeight& weight, int64_t k, int64_t n) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      codes[c] = codes[c].Load(weight.codes + Layout<kBits>::PieceOffset(k, n + c, weight.k));
    }
    scale = scale.Load(static_cast<const T*>(weight.scale) + weight.ScaleRow(k) * weight.n + n);
  }

  DEVICE float At(int i, int channel) const {
    return Layout<kBits>::Level(codes[channel].at, i) * scale[channel];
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

Status Launch(const WeightOnlyGemm& gemm, const Queue& queue) {
  const ProductPlan plan = Plan(gemm, queue.gpu);
  if (plan.kernel != ProductKernel::kPanels) {
    return (gemm.weight.bits == 4 ? LaunchWeightOnly<4> : LaunchWeightOnly<8>)(gemm, plan, queue);
  }
  return LaunchPanels(gemm, queue, [&](const Panel& panel, void* buffer, Operand* decoded) {
    *decoded = {buffer, panel.k, true};
    return DispatchPacked(gemm.weight, [&](auto type, auto bits) {
      using T = decltype(type);
      return LaunchForEach(panel.n / kChannels * panel.k / 8, queue,
                           DequantizePanel<T, bits()>{gemm.weight, panel, static_cast<T*>(buffer)});
    });
  });
}

Status Launch(const WeightDequantize& job, const Queue& queue) {
  return DispatchPacked(job.weight, [&](auto type, auto bits) {
    return LaunchForEach(job.weight.bytes() / (kChannels * kPieceBytes), queue,
                         DequantizeRows<decltype(type), bits()>{job});
  });
}

}  // namespace paddle_ext
