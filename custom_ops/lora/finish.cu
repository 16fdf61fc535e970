// The second kernel of a pass (pass.cu). It is a list of tasks, each of which writes one small
// matrix [width, rank]: a gradient or a projection, as the sum of its partial sums in order; or an
// adapter, rounded for the next GEMM. A thread makes four adjacent elements of a task. Where there
// are many parts, up to four lanes share those. They lie far apart in their warp, so that adjacent
// lanes read adjacent vectors. Among experts, a task on an adapter is repeated for each group.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "lora/matrix.cuh"
#include "lora/pass.h"

namespace paddle_ext::lora {
namespace {

constexpr int kThreads = 128, kInFlight = 9, kMostTasks = 3 * PassPlan::kMostStrips;

struct Task {
  Matrix to;
  unsigned vectors, inner;  // The elements come in lines of `inner`: rows, or else ranks.
  const float4* sums;       // [parts, vectors]; or null, to read `from`.
  unsigned parts, lanes_log2;
  Matrix from;
  unsigned blocks;  // For one group.
  bool is_grouped;  // Its parts are then those of the group's bands.
};

struct Tasks {
  unsigned ends[kMostTasks];  // Of each task's blocks.
  Task list[kMostTasks];
  int count = 0;
  Bands bands;

  unsigned blocks() const { return count ? ends[count - 1] : 0; }

  void Add(Task task, bool is_adapter) {
    task.is_grouped = is_adapter && bands.groups;
    while (!task.is_grouped && task.lanes_log2 < 2 && kInFlight << task.lanes_log2 < task.parts) {
      ++task.lanes_log2;
    }
    task.blocks = CeilDiv(int64_t{task.vectors} << task.lanes_log2, kThreads);
    ends[count] = blocks() + task.blocks * (task.is_grouped ? bands.groups.groups : 1);
    list[count++] = task;
  }
};

Task SumOf(const Matrix& to, int64_t width, const float* sums, int64_t parts) {
  return {to, unsigned(width * kRankStep / 4), unsigned(to.is_rank_first() ? width : kRankStep),
          reinterpret_cast<const float4*>(sums), unsigned(parts)};
}

// Every lane of a warp calls this. Those with `part` 0 get the whole sum.
DEVICE void AddUp(float (&total)[4], const Task& task, unsigned index, unsigned part,
                  unsigned end) {
  const unsigned lanes = 1 << task.lanes_log2;
#pragma unroll 1
  for (; part < end && index < task.vectors; part += kInFlight * lanes) {
    float4 loaded[kInFlight] = {};
#pragma unroll
    for (unsigned i = 0, own = part; i < kInFlight; ++i, own += lanes) {
      if (own < end) loaded[i] = task.sums[uint64_t{own} * task.vectors + index];
    }
#pragma unroll
    for (const float4& sums : loaded) {
      total[0] += sums.x, total[1] += sums.y, total[2] += sums.z, total[3] += sums.w;
    }
  }
#pragma unroll 1
  for (unsigned step = kWarp / 2; step >= kWarp >> task.lanes_log2; step /= 2) {
    for (float& value : total) value += __shfl_xor_sync(~0u, value, step);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 8) FinishKernel(const __grid_constant__ Tasks tasks) {
  LetNextKernelStart();
  int own = 0;
  while (blockIdx.x >= tasks.ends[own]) ++own;
  const Task& task = tasks.list[own];
  const unsigned block = blockIdx.x - (own ? tasks.ends[own - 1] : 0);
  const unsigned group = task.is_grouped ? block / task.blocks : 0;
  const unsigned thread = (block - group * task.blocks) * kThreads + threadIdx.x;
  const unsigned gap = kWarp >> task.lanes_log2, part = (thread % kWarp << task.lanes_log2) / kWarp;
  const unsigned index = thread / kWarp * gap + (thread & (gap - 1));
  const unsigned major = 4 * index / task.inner, minor = 4 * index - major * task.inner;
  const Matrix &to = task.to, &from = task.from;
  WaitForPreviousKernel();

  float total[4] = {};
  const unsigned first = task.is_grouped ? tasks.bands.FirstOf(group) : 0;
  const unsigned parts = task.is_grouped ? tasks.bands.CountOf(group) : task.parts;
  if (task.sums) {
    AddUp(total, task, index, first + part, first + parts);
  } else {
    if (task.is_grouped && parts == 0) return;  // No GEMM reads this adapter.
    from.Visit<T>([&](auto type) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (from.Has(major, minor + i))
          total[i] = Widen(from.At<decltype(type)>(group, major, minor + i));
      }
    });
  }
  if (part > 0 || index >= task.vectors) return;
  to.Visit<T>([&](auto type) {
    using Stored = decltype(type);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned row = to.is_rank_first() ? minor + i : major;
      const unsigned rank = to.is_rank_first() ? major : minor + i;
      if (!to.Has(row, rank)) continue;
      Stored& result = to.At<Stored>(group, row, rank);
      result = Narrow<Stored>(total[i] * to.scale + (to.accumulate ? Widen(result) : 0));
    }
  });
}

Matrix AsMatrix(const Rows& rows, Dtype dtype, int64_t width, int64_t rank, double scale) {
  return Matrix(
      Adapter{rows.data, dtype, width, rank, rows.stride, 1, scale, false, width * rows.stride});
}

}  // namespace

Status LaunchFinish(const Pass& pass, const PassPlan& plan, const Queue& queue) {
  Tasks tasks;
  tasks.bands = plan.BandsOf(pass);
  for (int i = 0; i < plan.count && plan.sums_grads; ++i) {
    const float* sums = plan.grad_sums + i * plan.down * kRankStep * plan.width;
    tasks.Add(SumOf(Matrix(plan.strips[i].grad), plan.width, sums, plan.down), true);
  }
  for (int i = 0, strips; i < plan.projections; i += strips) {
    // The two halves of a layer that makes both gate and up have one projection.
    const Rows& projected = plan.strips[i].projected;
    strips =
        i + 1 < plan.projections && plan.strips[i + 1].projected.data == projected.data ? 2 : 1;
    const float* sums = plan.projected_sums + i * plan.across * pass.m * kRankStep;
    tasks.Add(SumOf(AsMatrix(projected, pass.dtype, pass.m, kRankStep, 1), pass.m, sums,
                    strips * plan.across),
              false);
  }
  for (const Products& products : pass.products) {
    const auto& [dtype, adapter, width, out] = products.next;
    if (products.next.count() == 0) continue;
    const int64_t rank = adapter.padded_rank();
    tasks.Add({AsMatrix(out, dtype, width, rank, adapter.scale), unsigned(width * rank / 4),
               unsigned(rank), nullptr, 0, 0, Matrix(adapter)},
              true);
  }
  return DispatchHalf(pass.dtype, [&](auto type) {
    return LaunchKernel(FinishKernel<decltype(type)>,
                        {tasks.blocks(), kThreads, 0, 1, Start::kEarly}, queue, tasks);
  });
}

}  // namespace paddle_ext::lora
