// out[b, k, n] = T(level(b, k, n) * (local_scale(b, k / 64, n) * super_scale[b, n]))
//
// All tensors are row-major with the columns last. A thread takes N adjacent columns and a few
// packed rows of one group, loads them all, and decodes in registers. Neighbouring threads take
// neighbouring columns, so a warp stores 512 contiguous bytes of each output row.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "wintx/decode.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {
namespace {

constexpr int kThreads = 128, kInt2Parts = 8;

// A thread's work: one of the parts of a group, from `column` on.
struct Share {
  int64_t column, entry, group;  // `group` counts across the batch.
  int part;

  template <int N, int kParts>
  static DEVICE Share Of(const WinxUnzip& unzip) {
    const unsigned tiles = CeilDiv(unzip.columns, kThreads * N), strip = blockIdx.x / tiles;
    return {(int64_t{blockIdx.x % tiles} * kThreads + threadIdx.x) * N,
            strip / kParts / static_cast<unsigned>(unzip.groups), strip / kParts,
            static_cast<int>(strip % kParts)};
  }

  template <typename T>
  DEVICE const T* At(const T* tensor, int64_t row, const WinxUnzip& unzip) const {
    return tensor + row * unzip.stride + column;
  }

  template <typename T>
  DEVICE T* Out(int64_t row, const WinxUnzip& unzip) const {
    return static_cast<T*>(unzip.out) + row * unzip.columns + column;
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) WinxUnzipInt2(WinxUnzip unzip) {
  using namespace int2_format;
  using Bytes = Integers<uint8_t, N>;
  constexpr int kPackedRows = PackedRowsPerGroup(WintxFormat::kInt2) / kInt2Parts;
  const Share share = Share::Of<N, kInt2Parts>(unzip);
  if (share.column >= unzip.columns) return;

  const int64_t first = (share.group * kInt2Parts + share.part) * kPackedRows;
  Bytes packed[kPackedRows];
#pragma unroll
  for (int p = 0; p < kPackedRows; ++p) {
    packed[p] = Bytes::Load(share.At(static_cast<const uint8_t*>(unzip.zipped), first + p, unzip));
  }
  const int64_t nibble = unzip.Nibble(share.entry, share.group);
  const Bytes local = Bytes::Load(share.At(unzip.local_scale, nibble / 2, unzip));
  const auto code_scale = Vector<float, N>::Load(share.At(unzip.code_scale, share.entry, unzip));
  const auto code_zp = Vector<float, N>::Load(share.At(unzip.code_zp, share.entry, unzip));
  const auto super =
      Vector<T, N>::Load(share.At(static_cast<const T*>(unzip.super_scale), share.entry, unzip));
  const auto step =
      Vector<float, N>::From([&](int i) { return LocalScale(local.at[i], nibble) * super[i]; });

#pragma unroll
  for (int p = 0; p < kPackedRows; ++p) {
    uint32_t codes[N];
#pragma unroll
    for (int i = 0; i < N; ++i) codes[i] = Code(packed[p].at[i], code_scale[i], code_zp[i]);
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      Vector<T, N>::From([&](int i) {
        return Level(codes[i], row) * step[i];
      }).Store(share.Out<T>((first + p) * 4 + row, unzip));
    }
  }
}

// A thread takes a whole group, since every part would need its last word for the scale.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) WinxUnzipInt25(WinxUnzip unzip) {
  using namespace int25_format;
  using Words = Integers<uint16_t, N>;
  const Share share = Share::Of<N, 1>(unzip);
  if (share.column >= unzip.columns) return;

  const auto load = [&](int word) {
    const int64_t row = share.group * PackedRowsPerGroup(WintxFormat::kInt25) + word;
    return Words::Load(share.At(static_cast<const uint16_t*>(unzip.zipped), row, unzip));
  };
  Words packed[kScaleWord];
#pragma unroll
  for (int w = 0; w < kScaleWord; ++w) packed[w] = load(w);
  const Words last = load(kScaleWord);
  const auto super =
      Vector<T, N>::Load(share.At(static_cast<const T*>(unzip.super_scale), share.entry, unzip));
  const auto step =
      Vector<float, N>::From([&](int i) { return LocalScale(last.at[i]) * super[i]; });

  const auto store = [&](const Words& words, int word, int row) {
    const int64_t out_row = share.group * kWintxGroup + word * kRowsPerWord + row;
    Vector<T, N>::From([&](int i) {
      return Level(words.at[i], row) * step[i];
    }).Store(share.Out<T>(out_row, unzip));
  };
#pragma unroll
  for (int w = 0; w < kScaleWord; ++w) {
#pragma unroll
    for (int row = 0; row < kRowsPerWord; ++row) store(packed[w], w, row);
  }
  store(last, kScaleWord, 0);
}

}  // namespace

Status Launch(const WinxUnzip& unzip, const Queue& queue) {
  return DispatchHalf(unzip.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(unzip.columns | unzip.stride, [&](auto size) {
      constexpr int N = size();
      const auto launch = [&](auto kernel, int parts) {
        const int64_t strips = unzip.batch * unzip.groups * parts;
        return LaunchKernel(kernel, {strips * CeilDiv(unzip.columns, kThreads * N), kThreads},
                            queue, unzip);
      };
      return unzip.format == WintxFormat::kInt2 ? launch(WinxUnzipInt2<T, N>, kInt2Parts)
                                                : launch(WinxUnzipInt25<T, N>, 1);
    });
  });
}

Status PlainLayout::LaunchDequantize(const Panel& panel, void* out, Operand* operand,
                                     const Queue& queue) const {
  *operand = {out, panel.n};
  return Launch(WinxUnzip{Block(panel), out}, queue);
}

}  // namespace paddle_ext::wintx
