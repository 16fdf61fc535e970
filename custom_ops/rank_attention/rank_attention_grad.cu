// P_grad[block] = sum over the live pairs of `block` of outer(x[j], out_grad[i]): R * R GEMMs [D,
// pairs] @ [pairs, C], whose K depends on the table.
//
// The pairs are sorted by block, and the sorted list is cut into equal slices, so that skewed ranks
// cost nothing. A thread block takes one slice and one tile of [D, C], and gathers rows as it
// loads. A bucket that lies within a slice is written straight out. One that crosses a cut, which
// only the first and last of a slice can, leaves partial sums that a second kernel adds in order.
#include "rank_attention/launch.cuh"

namespace paddle_ext::rank_attention {
namespace {

DEVICE int SliceLength(const RankTable& table, const ParamGradPlan& plan) {
  return plan.buckets.starts[table.dead()] / plan.slices + 1;
}

// Where a slice leaves its share of the bucket that starts at `bucket_begin`.
template <typename T>
DEVICE T* PartialOf(const RankAttentionGrad& grad, const ParamGradPlan& plan, int slice, int length,
                    int bucket_begin) {
  const bool starts_here = bucket_begin >= slice * length;
  return static_cast<T*>(plan.partials) + (slice * 2 + starts_here) * grad.d * grad.c;
}

// A job for tile_gemm.cuh.
struct SumSlices {
  static constexpr bool kDepthLastInA = false, kDepthLastInB = false, kRecomputes = false;
  static constexpr int kRun = 512;

  RankAttentionGrad grad;
  ParamGradPlan plan;

  template <typename Gemm>
  DEVICE void operator()(Gemm& gemm) const {
    using T = typename Gemm::Element;
    __shared__ RowPair pairs[kRun];
    const int d = grad.d, c = grad.c, tiles_across = CeilDiv(c, Gemm::kColumns);
    const int slice = blockIdx.x / int(plan.tiles), tile = blockIdx.x % int(plan.tiles);
    const int first_row = tile / tiles_across * Gemm::kRows;
    const int first_column = tile % tiles_across * Gemm::kColumns;
    const auto row_of = [](const void* matrix, int row, int width) {
      return row < 0 ? nullptr : static_cast<const T*>(matrix) + int64_t{row} * width;
    };
    PrefetchArray(grad.features,
                  (grad.gathered ? grad.table.pairs() : grad.table.rows) * grad.d * sizeof(T));
    PrefetchArray(grad.out_grad, grad.table.rows * grad.c * sizeof(T));
    WaitForPreviousKernel();
    LetNextKernelStart();

    const int length = SliceLength(grad.table, plan);
    for (int block = 0; block < grad.table.dead(); ++block) {
      const int bucket_begin = plan.buckets.starts[block],
                bucket_end = plan.buckets.starts[block + 1];
      const int begin = max(bucket_begin, slice * length),
                end = min(bucket_end, (slice + 1) * length);
      if (begin >= end) continue;

      for (int first = begin; first < end; first += kRun) {
        const int count = min(kRun, end - first);
#pragma unroll
        for (int i = threadIdx.x; i < kRun; i += kFetchThreads) {
          pairs[i] = i < count ? plan.pairs[first + i] : RowPair{-1, -1};
        }
        gemm.Accumulate(count, [&](auto& a, auto& b, int depth) {
          a.Fetch(d, first_row,
                  [&](int k) { return row_of(grad.features, pairs[depth + k].feature, d); });
          b.Fetch(c, first_column,
                  [&](int k) { return row_of(grad.out_grad, pairs[depth + k].gradient, c); });
        });
      }
      T* out = begin == bucket_begin && end == bucket_end
                   ? static_cast<T*>(grad.param_grad) + block * grad.d * c
                   : PartialOf<T>(grad, plan, slice, length, bucket_begin);
      const int row = first_row + threadIdx.x;
      gemm.Store({out, c, first_column}, row < d ? row : -1);
    }
  }
};

// Finishes the blocks that no single slice wrote. Four lanes share N elements and take the slices
// in turn. An index out of range makes the whole gradient NaN.
template <typename T, int N>
__global__ void AddSlices(RankAttentionGrad grad, ParamGradPlan plan, unsigned blocks_per_bucket) {
  const int block = blockIdx.x / blocks_per_bucket, turn = threadIdx.x % 4;
  const int64_t index =
      (int64_t{blockIdx.x % blocks_per_bucket} * blockDim.x + threadIdx.x) / 4 * N;
  const int64_t size = grad.d * grad.c;
  WaitForPreviousKernel();

  const int* starts = plan.buckets.starts;
  const bool valid = starts[grad.table.out_of_range()] == grad.table.pairs();
  const int length = SliceLength(grad.table, plan), begin = starts[block], end = starts[block + 1];
  const int first = begin / length, last = begin == end ? -1 : (end - 1) / length;
  if (valid && first == last) return;

  T totals[N] = {};
  if (valid && index < size) {
#pragma unroll 8
    for (int slice = first + turn; slice <= last; slice += 4) {
      const auto part = Vector<T, N>::Load(PartialOf<T>(grad, plan, slice, length, begin) + index);
#pragma unroll
      for (int i = 0; i < N; ++i) totals[i] += part[i];
    }
  }
  const auto sum = Vector<T, N>::From([&](int i) { return valid ? WarpSum(totals[i], 4) : NAN; });
  if (turn == 0 && index < size) sum.Store(static_cast<T*>(grad.param_grad) + block * size + index);
}

}  // namespace

Status Launch(const RankAttentionGrad& grad, const Queue& queue) {
  Arena arena(queue.workspace);
  const ParamGradPlan plan = Plan(grad, queue.gpu, arena);
  RETURN_IF_ERROR(LaunchIndex(grad, plan, queue));
  RETURN_IF_ERROR(LaunchJob(SumSlices{grad, plan}, plan.tiling, plan.tiles * plan.slices, queue));
  return DispatchWide(grad.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(grad.d * grad.c, [&](auto size) {
      constexpr int kThreads = 256;
      const int64_t blocks = CeilDiv(grad.d * grad.c / size() * 4, kThreads);
      return LaunchKernel(AddSlices<T, size()>,
                          {blocks * grad.table.dead(), kThreads, 0, 1, Start::kEarly}, queue, grad,
                          plan, blocks);
    });
  });
}

}  // namespace paddle_ext::rank_attention
