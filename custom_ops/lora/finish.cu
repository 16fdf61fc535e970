// The second kernel of a pass (pass.cu). It is a list of tasks, each of which writes one small
// matrix [width, rank]: a gradient or a projection, as the sum of its partial sums in order; or an
// adapter, rounded for the next GEMM. A thread makes four adjacent elements of a task. Where there
// are many parts, up to four lanes share those. They lie far apart in their warp, so that adjacent
// lanes read adjacent vectors.
//
// Among experts, a task on an adapter is repeated for each group. There are then many more elements
// with few parts each, so a thread makes several vectors at once.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/vector.cuh"
#include "lora/matrix.cuh"
#include "lora/pass.h"

namespace paddle_ext::lora {
namespace {

constexpr int kThreads = 128, kInFlight = 9, kMostTasks = 3 * PassPlan::kMostStrips;
constexpr int kGroupedVectors = 4;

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
    while (!bands.groups && task.lanes_log2 < 2 && kInFlight << task.lanes_log2 < task.parts) {
      ++task.lanes_log2;
    }
    task.blocks = CeilDiv(int64_t{task.vectors} << task.lanes_log2,
                          kThreads * (bands.groups ? kGroupedVectors : 1));
    ends[count] = blocks() + task.blocks * (task.is_grouped ? bands.groups.groups : 1);
    list[count++] = task;
  }
};

Task SumOf(const Matrix& to, int64_t width, const float* sums, int64_t parts) {
  return {to, unsigned(width * kRankStep / 4), unsigned(to.is_rank_first() ? width : kRankStep),
          reinterpret_cast<const float4*>(sums), unsigned(parts)};
}

// Every lane of a warp calls this, for the vectors from `index` on that lie kThreads apart. The
// lanes with the first `part` get the whole sums.
template <int kVectors>
DEVICE void AddUp(float (&totals)[kVectors][4], const Task& task, unsigned index, unsigned part,
                  unsigned end) {
  constexpr int kParts = kInFlight / kVectors;
  const unsigned lanes = 1 << task.lanes_log2;
#pragma unroll 1
  for (; part < end && index < task.vectors; part += kParts * lanes) {
    float4 loaded[kParts * kVectors] = {};
#pragma unroll
    for (unsigned i = 0; i < kParts * kVectors; ++i) {
      const unsigned own = part + i / kVectors * lanes, vector = index + i % kVectors * kThreads;
      if (own < end && vector < task.vectors)
        loaded[i] = task.sums[uint64_t{own} * task.vectors + vector];
    }
#pragma unroll
    for (int i = 0; i < kParts * kVectors; ++i) {
      float* total = totals[i % kVectors];
      total[0] += loaded[i].x, total[1] += loaded[i].y, total[2] += loaded[i].z,
          total[3] += loaded[i].w;
    }
  }
#pragma unroll 1
  for (unsigned step = kWarp / 2; kVectors == 1 && step >= kWarp >> task.lanes_log2; step /= 2) {
    for (float& value : totals[0]) value += __shfl_xor_sync(~0u, value, step);
  }
}

// Elements `minor` to minor + 3 of line `major`, which are adjacent in memory.
template <typename Stored>
DEVICE void Store(const Matrix& to, unsigned group, unsigned major, unsigned minor,
                  const float (&total)[4]) {
  using Four = Vector<Stored, 4>;
  const bool turns = to.is_rank_first();
  const auto has = [&](int i) {
    return turns ? to.Has(minor + i, major) : to.Has(major, minor + i);
  };
  Stored* first = turns ? &to.At<Stored>(group, minor, major) : &to.At<Stored>(group, major, minor);
  if (has(3) && !to.accumulate && reinterpret_cast<uintptr_t>(first) % sizeof(Four) == 0) {
    return Four::From([&](int i) { return total[i] * to.scale + 0.0f; }).Store(first);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (has(i))
      first[i] = Narrow<Stored>(total[i] * to.scale + (to.accumulate ? Widen(first[i]) : 0));
  }
}

template <typename T, int kVectors>
__global__ void __launch_bounds__(kThreads, kVectors == 1 ? 8 : 6)
    FinishKernel(const __grid_constant__ Tasks tasks) {
  LetNextKernelStart();
  int own = 0;
  while (blockIdx.x >= tasks.ends[own]) ++own;
  const Task& task = tasks.list[own];
  const bool is_grouped = kVectors > 1 && task.is_grouped;
  const unsigned block = blockIdx.x - (own ? tasks.ends[own - 1] : 0);
  const unsigned group = is_grouped ? block / task.blocks : 0;
  const unsigned thread = (block - group * task.blocks) * kVectors * kThreads + threadIdx.x;
  const unsigned gap = kWarp >> task.lanes_log2, part = (thread % kWarp << task.lanes_log2) / kWarp;
  const unsigned index = thread / kWarp * gap + (thread & (gap - 1));
  unsigned majors[kVectors], minors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const unsigned element = 4 * (index + v * kThreads);
    majors[v] = element / task.inner, minors[v] = element - majors[v] * task.inner;
  }
  const Matrix& from = task.from;
  WaitForPreviousKernel();

  float totals[kVectors][4] = {};
  const unsigned first = is_grouped ? tasks.bands.FirstOf(group) : 0;
  const unsigned parts = is_grouped ? tasks.bands.CountOf(group) : task.parts;
  if (task.sums) {
    AddUp(totals, task, index, first + part, first + parts);
  } else {
    if (is_grouped && parts == 0) return;  // No GEMM reads this adapter.
    from.Visit<T>([&](auto type) {
#pragma unroll
      for (int i = 0; i < 4 * kVectors; ++i) {
        const unsigned row = majors[i / 4], rank = minors[i / 4] + i % 4;
        if (from.Has(row, rank))
          totals[i / 4][i % 4] = Widen(from.At<decltype(type)>(group, row, rank));
      }
    });
  }
  task.to.Visit<T>([&](auto type) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (part > 0 || index + v * kThreads >= task.vectors) break;
      Store<decltype(type)>(task.to, group, majors[v], minors[v], totals[v]);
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
    using T = decltype(type);
    return LaunchKernel(pass.groups ? FinishKernel<T, kGroupedVectors> : FinishKernel<T, 1>,
                        {tasks.blocks(), kThreads, 0, 1, Start::kEarly}, queue, tasks);
  });
}

}  // namespace paddle_ext::lora
