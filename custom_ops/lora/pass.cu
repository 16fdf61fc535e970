// One read of x[m, width] for a padded rank of 16 and fp32 adapters (lora.h):
//
//   projected = T(x @ T(adapter))        grad^T = cofactor^T @ x
//
// A block takes a band of rows and 512 columns, and each of its warps 64 of those columns. A warp
// keeps its part of the adapter and of grad^T in registers, and streams its columns through a ring
// of its own, 16 rows at a step. Both products run on mma.sync, from the same tile: ldmatrix gives
// x as operand A of the first, and ldmatrix.trans as operand B of the second. After each step, the
// warps add up their parts of `projected` in shared memory.
//
// Both results leave as fp32 partial sums, one for each block across or down. A second kernel adds
// those in order. Each kernel starts early, behind the one before it.
#include "common/launch.cuh"
#include "common/tensor_core.cuh"
#include "lora/lora.h"

namespace paddle_ext::lora {
namespace {

constexpr int kWarpColumns = 64, kWarps = PassPlan::kColumns / kWarpColumns;
constexpr int kThreads = kWarps * kWarp, kStepRows = PassPlan::kStepRows;
constexpr int kSlices = kWarpColumns / 16;
static_assert(kThreads == kStepRows * kRankStep, "a thread adds up one element of a step");

// An fp32 adapter, with 32-bit indices. These kernels are so short that their own length counts.
struct Matrix {
  float* data;
  unsigned width, rank, row_stride, rank_stride;
  float scale;

  explicit Matrix(const Adapter& a)
      : data(static_cast<float*>(a.data)),
        width(a.width),
        rank(a.rank),
        row_stride(a.IndexOf(1, 0)),
        rank_stride(a.IndexOf(0, 1)),
        scale(a.scale) {}

  DEVICE bool Has(unsigned row, unsigned column) const { return row < width && column < rank; }
  DEVICE float& At(unsigned row, unsigned column) const {
    return data[row * row_stride + column * rank_stride];
  }
  DEVICE float Scaled(unsigned row, unsigned column) const {
    return (Has(row, column) ? At(row, column) : 0) * scale;
  }
};

struct alignas(128) Stage {
  uint8_t x[kStepRows * 2 * kWarpColumns];       // Swizzled.
  uint8_t cofactor[2][kStepRows][kVectorBytes];  // Ranks 0 to 7 of each row, and then 8 to 15.
};

template <int kStages>
struct Shared {
  Stage stages[kWarps][kStages];
  float4 projected[kWarps][2][kWarp];  // One step's accumulators, as the lanes hold them.
};

constexpr int kShortRing = 4, kLongRing = 8;
static_assert(sizeof(Shared<kShortRing>) <= kSmallestGpu.dynamic_shared_bytes());

// Walks down a warp's columns, and starts the copies of 16 rows at a time.
template <typename T, bool kSumsGrad>
class Fetcher {
 public:
  DEVICE Fetcher(const Pass& pass, int64_t first, int rows, unsigned column)
      : stride_(pass.width), lane_(threadIdx.x % kWarp), rows_(rows) {
    column += lane_ % 8 * 8;
    has_column_ = column < stride_;
    x_ = static_cast<const T*>(pass.x) + first * stride_ + (has_column_ ? column : 0);
    cofactor_ = static_cast<const T*>(pass.cofactor) + first * kRankStep + lane_ % 2 * 8;
  }

  // What lies past the last row or column becomes zeros. x is marked as read once, so that it does
  // not push the results of the GEMM before out of L2.
  DEVICE void Next(Stage& stage) {
    if (rows_ > 0) {
#pragma unroll
      for (int line = lane_ / 8, i = 0; i < kStepRows / 4; ++i, line += 4) {
        const bool inside = line < rows_;
        CopyAsync(stage.x + Swizzled(line, lane_ % 8), x_ + (inside ? line * stride_ : 0),
                  inside && has_column_ ? 16 : 0, CachePolicy(true));
      }
      if (const int line = lane_ / 2; kSumsGrad) {
        CopyAsync<16>(stage.cofactor[lane_ % 2][line],
                      cofactor_ + (line < rows_ ? line * kRankStep : 0), line < rows_ ? 16 : 0);
      }
    }
    CommitCopies();
    x_ += kStepRows * stride_, cofactor_ += kStepRows * kRankStep, rows_ -= kStepRows;
  }

 private:
  const T *x_, *cofactor_;
  unsigned stride_, lane_;
  int rows_;
  bool has_column_;
};

template <typename T, bool kProjects, bool kSumsGrad, int kStages>
__global__ void __launch_bounds__(kThreads, 1) PassKernel(Pass pass, PassPlan plan, Matrix matrix) {
  extern __shared__ __align__(128) uint8_t bytes[];
  auto& shared = *reinterpret_cast<Shared<kStages>*>(bytes);
  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const unsigned down = blockIdx.x / unsigned(plan.across),
                 across = blockIdx.x - down * plan.across;
  const unsigned column = across * PassPlan::kColumns + warp * kWarpColumns, width = pass.width;
  const int64_t first = down * plan.rows;
  const int rows = Min(plan.rows, pass.m - first);
  Stage* ring = shared.stages[warp];
  Fetcher<T, kSumsGrad> fetcher(pass, first, rows, column);
  WaitForPreviousKernel();
  LetNextKernelStart();

  float values[8 * kSlices];  // Operand B of each slice, for ranks 0 to 7 and then for 8 to 15.
  if constexpr (kProjects) {
#pragma unroll
    for (int i = 0; i < 8 * kSlices; ++i) {
      const unsigned row = column + 2 * t + i / 8 * 16 + i / 2 % 2 * 8 + i % 2,
                     rank = i / 4 % 2 * 8 + g;
      values[i] = matrix.Has(row, rank) ? matrix.At(row, rank) : 0;
    }
  }
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetcher.Next(ring[step]);
  uint32_t adapter[kSlices][4];
  if constexpr (kProjects) {
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) {
      adapter[i / 4][i % 4] =
          NarrowPair<T>(values[2 * i] * matrix.scale, values[2 * i + 1] * matrix.scale);
    }
  }
  // The thread adds up element threadIdx.x % 4 of the fragment of lane `holder`.
  const unsigned holder = threadIdx.x / 4 % kWarp;
  const int line = holder / 4 + threadIdx.x / 2 % 2 * 8;
  float* projected_sum = plan.projected_sums + (across * pass.m + first + line) * kRankStep +
                         threadIdx.x / (4 * kWarp) * 8 + holder % 4 * 2 + threadIdx.x % 2;
  float grad[2 * kSlices][4] = {};

#pragma unroll 1
  for (int row = 0; row < rows; row += kStepRows, projected_sum += kStepRows * kRankStep) {
    const unsigned step = unsigned(row) / kStepRows;
    WaitForCopies<kStages - 2>();
    __syncwarp();
    fetcher.Next(ring[(step + kStages - 1) % kStages]);
    const Stage& stage = ring[step % kStages];
    uint32_t cofactor[4];
    if constexpr (kSumsGrad) {
      LoadMatrices<true>(cofactor,
                         SharedAddress(stage.cofactor[lane / 8 % 2][lane / 16 * 8 + lane % 8]));
    }
    float projected[2][4] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint32_t address = SharedAddress(stage.x + Swizzled(lane % 16, 2 * slice + lane / 16));
      uint32_t x[4];
      if constexpr (kProjects) {
        LoadMatrices(x, address);
        Mma<T>(projected[0], x, adapter[slice]);
        Mma<T>(projected[1], x, adapter[slice] + 2);
      }
      if constexpr (kSumsGrad) {
        LoadMatrices<true>(x, address);
        Mma<T>(grad[2 * slice], cofactor, x);
        Mma<T>(grad[2 * slice + 1], cofactor, x + 2);
      }
    }
    if constexpr (kProjects) {
      __syncthreads();
      shared.projected[warp][0][lane] = BitCast<float4>(projected[0]);
      shared.projected[warp][1][lane] = BitCast<float4>(projected[1]);
      __syncthreads();
      float sum = 0;
#pragma unroll
      for (const auto& part : shared.projected)
        sum += reinterpret_cast<const float*>(part)[threadIdx.x];
      if (row + line < rows) *projected_sum = sum;
    }
  }

  if constexpr (kSumsGrad) {
    float* sums = plan.grad_sums + int64_t{down} * kRankStep * width;
    sums += pass.adapter.rank_first ? g * width + column + 2 * t : (column + 2 * t) * kRankStep + g;
#pragma unroll
    for (int octet = 0; octet < 2 * kSlices; ++octet) {
      if (column + 8 * octet >= width) break;
      const float* own = grad[octet];
      if (pass.adapter.rank_first) {
        *reinterpret_cast<float2*>(sums + 8 * octet) = {own[0], own[1]};
        *reinterpret_cast<float2*>(sums + 8 * octet + 8 * width) = {own[2], own[3]};
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[(8 * octet + i % 2) * kRankStep + i / 2 * 8] = own[i];
      }
    }
  }
}

constexpr int kFinishThreads = 128, kInFlight = 9;

// The sum of `parts` arrays of `vectors` float4. For many parts, up to 4 lanes share each vector.
// They lie far apart in their warp, so that adjacent lanes read adjacent vectors.
struct Sum {
  const float4* data;
  int64_t vectors, parts;
  int lanes_log2 = 0;

  Sum(const float* data, int64_t elements, int64_t parts)
      : data(reinterpret_cast<const float4*>(data)), vectors(elements / 4), parts(parts) {
    while (lanes_log2 < 2 && kInFlight << lanes_log2 < parts) ++lanes_log2;
  }

  HOST_DEVICE int64_t blocks() const { return CeilDiv(vectors << lanes_log2, kFinishThreads); }
};

// The second kernel's blocks take, in this order: the gradient, `projected`, and Pass::next.
struct Finish {
  Sum sums[2];
  int64_t ends[2];
  Matrix grad, next;
  unsigned width, next_width;
  bool rank_first;
  void *projected, *next_out;
};

template <typename T>
__global__ void __launch_bounds__(kFinishThreads) FinishKernel(const __grid_constant__ Finish job) {
  LetNextKernelStart();
  WaitForPreviousKernel();
  if (blockIdx.x >= job.ends[1]) {
    const unsigned index = (blockIdx.x - job.ends[1]) * kFinishThreads + threadIdx.x;
    if (index / 4 >= job.next_width) return;
    Vector<T, 4>::From([&](int i) {
      return job.next.Scaled(index / 4, index % 4 * 4 + i);
    }).Store(static_cast<T*>(job.next_out) + 4 * index);
    return;
  }
  const bool is_grad = blockIdx.x < job.ends[0];
  const Sum& sum = job.sums[!is_grad];
  const int64_t thread = (blockIdx.x - (is_grad ? 0 : job.ends[0])) * kFinishThreads + threadIdx.x;
  const int lanes = 1 << sum.lanes_log2, parts = sum.parts, gap = kWarp >> sum.lanes_log2;
  const int lane = threadIdx.x % kWarp * lanes / kWarp;
  const int64_t index = thread / kWarp * gap + (threadIdx.x & (gap - 1));
  float total[4] = {};
#pragma unroll 1
  for (int first = lane; first < parts && index < sum.vectors; first += kInFlight * lanes) {
    float4 loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0, part = first; i < kInFlight; ++i, part += lanes) {
      if (part < parts) loaded[i] = sum.data[part * sum.vectors + index];
    }
#pragma unroll
    for (const float4& part : loaded)
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
  }
#pragma unroll 1
  for (int step = kWarp / 2; step >= gap; step /= 2) {
    for (float& value : total) value += __shfl_xor_sync(~0u, value, step);
  }
  if (lane > 0 || index >= sum.vectors) return;
  if (!is_grad) {
    Vector<T, 4>::From([&](int i) {
      return total[i];
    }).Store(static_cast<T*>(job.projected) + 4 * index);
    return;
  }
  const unsigned inner = job.rank_first ? job.width : kRankStep, element = 4 * index;
  const unsigned major = element / inner, minor = element - major * inner;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned row = job.rank_first ? minor + i : major,
                   rank = job.rank_first ? major : minor + i;
    if (job.grad.Has(row, rank)) job.grad.At(row, rank) = total[i] * job.grad.scale;
  }
}

template <typename T, int kStages>
Status LaunchPass(const Pass& pass, const PassPlan& plan, const Queue& queue) {
  const auto kernel = !pass.adapter_grad ? PassKernel<T, true, false, kStages>
                      : pass.projected   ? PassKernel<T, true, true, kStages>
                                         : PassKernel<T, false, true, kStages>;
  const Grid grid{plan.across * plan.down, kThreads, sizeof(Shared<kStages>), 1, Start::kEarly};
  return LaunchKernel(kernel, grid, queue, pass, plan, Matrix(pass.adapter));
}

}  // namespace

Status Launch(const Pass& pass, const Queue& queue) {
  Arena arena(queue.workspace);
  const PassPlan plan(pass, queue.gpu, arena);
  const Sum grad(plan.grad_sums, pass.adapter_grad ? pass.width * kRankStep : 0, plan.down);
  const Sum projected(plan.projected_sums, pass.projected ? pass.m * kRankStep : 0, plan.across);
  const Finish finish{{grad, projected},
                      {grad.blocks(), grad.blocks() + projected.blocks()},
                      Matrix(pass.grad()),
                      Matrix(pass.next.adapter),
                      unsigned(pass.width),
                      unsigned(pass.next.width),
                      pass.adapter.rank_first,
                      pass.projected,
                      pass.next.out};
  const int64_t blocks = finish.ends[1] + CeilDiv(pass.next.count() / 4, kFinishThreads);
  const bool has_room = sizeof(Shared<kLongRing>) <= queue.gpu.dynamic_shared_bytes();
  return DispatchHalf(pass.dtype, [&](auto type) {
    using T = decltype(type);
    RETURN_IF_ERROR(
        (has_room ? LaunchPass<T, kLongRing> : LaunchPass<T, kShortRing>)(pass, plan, queue));
    return LaunchKernel(FinishKernel<T>, {blocks, kFinishThreads, 0, 1, Start::kEarly}, queue,
                        finish);
  });
}

}  // namespace paddle_ext::lora
