// W[k, n] = T(q[k, n] * scale[k / group, n]) from Paddle's packed layout (see layout.h).
//
// Both kernels load whole 16-byte pieces and store whole 16-byte vectors. One writes a panel with k
// last, which is how pieces run, for cuBLAS to read; the other writes [k, n] for the user.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "weight_only/plan.h"

namespace paddle_ext {
namespace {

using Piece = Integers<uint32_t, 4>;
constexpr int kChannels = 8;  // A thread's share, in both kernels.

// A thread takes 8 values of k from each of its channels. The lanes that share a piece all load it.
template <typename T, int kBits>
struct DequantizePanel {
  PackedWeight weight;
  Panel panel;
  T* out;

  DEVICE void operator()(uint32_t index) const {
    using L = Layout<kBits>;
    const uint32_t octets = panel.depth / 8, row = index / octets * kChannels,
                   octet = index % octets;
    const int64_t k = panel.first_k + octet * 8, n = panel.first_channel + row;
    Piece pieces[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      pieces[c] = Piece::Load(weight.codes + L::PieceOffset(k, n + c, weight.k));
    }
    const auto scale = Vector<T, kChannels>::Load(static_cast<const T*>(weight.scale) +
                                                  weight.ScaleRow(k) * weight.n + n);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (uint32_t& word : pieces[c].at) word >>= octet % L::kPieceOctets * kBits;
      Vector<T, 8>::From([&](int i) {
        return L::Level(pieces[c].at, i) * scale[c];
      }).Store(out + (row + c) * panel.depth + octet * 8);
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
    Piece pieces[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      pieces[c] = Piece::Load(weight.codes + L::PieceOffset(k, n + c, weight.k));
    }
    const auto scale = Vector<T, kChannels>::Load(static_cast<const T*>(weight.scale) +
                                                  weight.ScaleRow(k) * weight.n + n);
#pragma unroll
    for (int i = 0; i < L::kPieceDepth; ++i) {
      Vector<T, kChannels>::From([&](int c) {
        return L::Level(pieces[c].at, i) * scale[c];
      }).Store(static_cast<T*>(job.out) + (k + i) * weight.n + n);
    }
  }
};

}  // namespace

Status LaunchPanels(const WeightOnlyGemm& gemm, const Queue& queue) {
  void* buffer = static_cast<char*>(queue.workspace) + kGemmWorkspaceBytes;
  for (int64_t first = 0, step = PanelWidth(gemm); first < gemm.width(); first += step) {
    const int64_t width = Min(step, gemm.width() - first);
    const Panel panel = Panel::Of(gemm, first, width);
    RETURN_IF_ERROR(DispatchPacked(gemm.weight, [&](auto type, auto bits) {
      using T = decltype(type);
      return LaunchForEach(panel.channels / kChannels * panel.depth / 8, queue,
                           DequantizePanel<T, bits()>{gemm.weight, panel, static_cast<T*>(buffer)});
    }));
    RETURN_IF_ERROR(Launch(PanelProduct(gemm, first, width, buffer), queue));
  }
  return {};
}

Status Launch(const WeightDequantize& job, const Queue& queue) {
  return DispatchPacked(job.weight, [&](auto type, auto bits) {
    return LaunchForEach(job.weight.bytes() / (kChannels * kPieceBytes), queue,
                         DequantizeRows<decltype(type), bits()>{job});
  });
}

}  // namespace paddle_ext
