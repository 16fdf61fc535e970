// One read of x[m, width], for up to four strips of 16 ranks (pass.h). For each strip:
//
//   projected = T(x @ T(adapter))        grad^T = cofactor^T @ x
//
// A block takes a band of rows and 512 columns, and each of its warps 64 of those columns. A warp
// keeps its part of the adapters and of grad^T in registers, and streams its columns through a ring
// of stages, 16 rows at a step. Both products run on mma.sync, from the same tile: ldmatrix gives x
// as operand A of the first, and ldmatrix.trans as operand B of the second. After each step, the
// warps add up their parts of `projected` in shared memory.
//
// Before the products, each lane may rewrite the vectors that it has fetched, and store them:
//
//   inputs     tiles as fetched        tiles as multiplied
//   1          x                       mask(x)
//   2          gate, up                -, mask(act)
//   3          gate, up, act_grad      gate_grad, up_grad, mask(act), with one strip for each
//
// Among experts (kGrouped), a band lies in one group, and has that group's adapters. One input may
// be gathered from other rows, and a gating has a weight for each row.
//
// Both results leave as fp32 partial sums, one for each block across or down, which finish.cu adds
// in order. Each kernel starts early, behind the one before it.
#include "common/launch.cuh"
#include "common/tensor_core.cuh"
#include "lora/matrix.cuh"
#include "lora/pass.h"

namespace paddle_ext::lora {
namespace {

constexpr int kWarps = PassPlan::kWarps, kWarpColumns = PassPlan::kColumns / kWarps;
constexpr int kThreads = kWarps * kWarp, kStepRows = PassPlan::kStepRows;
constexpr int kSlices = kWarpColumns / 16, kLaneVectors = kStepRows * kWarpColumns / 8 / kWarp;
constexpr int kTileBytes = 2 * kStepRows * kWarpColumns, kCofactorBytes = 2 * kStepRows * kRankStep;
static_assert(kThreads == kStepRows * kRankStep, "a thread adds up one element of a step");

struct Job {
  Rows inputs[3];
  Rows outputs[3];  // Where each tile is stored once it is rewritten, if anywhere.
  Mask mask;
  bool is_gelu;
  unsigned m, width, across, down, rows, stages;
  Matrix adapters[PassPlan::kMostStrips];
  Rows cofactors[PassPlan::kMostStrips];
  float *projected_sums, *grad_sums;
  Bands bands;
  const void* by_row;  // For each row, the int32 row to gather or the float weight; or null.
  float* weight_grad_parts;
};

// A stage holds tiles[input][warp], which are swizzled, and then the block's cofactors[strip], each
// with ranks 0 to 7 of all its rows and then ranks 8 to 15.
template <typename T, int kInputs, int kStrips, int kProjections, bool kSumsGrads, bool kGrouped>
class Warp {
 public:
  static constexpr int kStageBytes = PassPlan::StageBytes(kInputs, kSumsGrads ? kStrips : 0);

  DEVICE explicit Warp(const Job& job)
      : job_(job),
        down_(blockIdx.x / job.across),
        across_(blockIdx.x - down_ * job.across),
        column_(across_ * PassPlan::kColumns + warp() * kWarpColumns),
        first_(down_ * job.rows),
        end_(min(first_ + job.rows, job.m)) {}

  DEVICE void Run(uint8_t* shared) {
    uint8_t* const ring = shared + PassPlan::SumBytes(kProjections);
    uint8_t* const ring_end = ring + job_.stages * kStageBytes;
    const unsigned ahead = (job_.stages - 1) * kStepRows;
    WaitForPreviousKernel();
    LetNextKernelStart();
    if (kGrouped && !FindBand()) return;
    uint8_t* free = ring;
#pragma unroll 1
    for (unsigned row = first_; row < first_ + ahead; row += kStepRows, free += kStageBytes) {
      Fetch(free, row);
    }
    const uint64_t seed = job_.mask ? *job_.mask.seed : 0;
    LoadAdapters();

    uint8_t* stage = ring;
#pragma unroll 1
    for (unsigned row = first_; row < end_; row += kStepRows) {
      WaitForAllBut(job_.stages - 2);
      __syncthreads();
      Fetch(free, row + ahead);
      if (kInputs > 1 || job_.mask || (kGrouped && job_.outputs[0])) Rewrite(stage, row, seed);
      Multiply(stage, reinterpret_cast<float4*>(shared));
      if constexpr (kProjections > 0) {
        __syncthreads();
        StoreProjections(reinterpret_cast<const float*>(shared), row);
      }
      free = stage;
      stage = stage + kStageBytes == ring_end ? ring : stage + kStageBytes;
    }
    if constexpr (kSumsGrads) StoreGrads();
  }

 private:
  static DEVICE unsigned warp() { return threadIdx.x / kWarp; }
  static DEVICE unsigned lane() { return threadIdx.x % kWarp; }

  static DEVICE uint8_t* TileOf(uint8_t* stage, int input) {
    return stage + (input * kWarps + warp()) * kTileBytes;
  }
  static DEVICE uint8_t* CofactorOf(uint8_t* stage, int strip, unsigned half, unsigned line) {
    return stage + kInputs * kWarps * kTileBytes + strip * kCofactorBytes +
           (half * kStepRows + line) * kVectorBytes;
  }

  static DEVICE uint32_t* ByRow() {
    __shared__ uint32_t values[PassPlan::kMostBandRows];
    return values;
  }

  // Also keeps the band's part of `by_row` in shared memory. Returns false if it has no rows.
  DEVICE bool FindBand() {
    const Bands::Band band = job_.bands.At(down_);
    group_ = band.group, first_ = band.first, end_ = band.end;
    for (unsigned row = first_ + threadIdx.x; row < end_; row += kThreads) {
      const auto* given = static_cast<const uint32_t*>(job_.by_row);
      ByRow()[row - first_] = given ? given[row] : kInputs == 1 ? row : BitCast<uint32_t>(1.0f);
    }
    __syncthreads();
    return first_ < end_;
  }

  template <int kMost = 6>
  static DEVICE void WaitForAllBut(int pending) {
    if (pending >= kMost) return WaitForCopies<kMost>();
    if constexpr (kMost > 0) WaitForAllBut<kMost - 1>(pending);
  }

  // Calls body(offset in a tile, row, column, whether x has those) for each of the lane's vectors.
  template <typename Body>
  DEVICE void ForEachVector(unsigned first_row, Body body) const {
    const unsigned column = column_ + lane() % 8 * 8;
#pragma unroll
    for (unsigned i = 0, line = lane() / 8; i < kLaneVectors; ++i, line += 4) {
      const unsigned row = first_row + line;
      body(Swizzled(line, lane() % 8), row, column, row < end_ && column < job_.width);
    }
  }

  static DEVICE T* At(const Rows& rows, unsigned row, unsigned column) {
    return static_cast<T*>(rows.data) + (uint64_t{row} * unsigned(rows.stride) + column);
  }

  // What lies past the last row or column becomes zeros.
  DEVICE void Fetch(uint8_t* stage, unsigned first_row) const {
    if (first_row < end_) {
      ForEachVector(first_row, [&](unsigned offset, unsigned row, unsigned column, bool inside) {
        if (kGrouped && kInputs == 1 && inside) row = ByRow()[row - first_];
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
          CopyAsync<16>(TileOf(stage, i) + offset,
                        At(job_.inputs[i], inside ? row : 0, inside ? column : 0), inside ? 16 : 0);
        }
      });
      if (kSumsGrads && warp() < kStrips) {
        const unsigned line = lane() / 2, half = lane() % 2, row = first_row + line;
        CopyAsync<16>(CofactorOf(stage, warp(), half, line),
                      At(job_.cofactors[warp()], row < end_ ? row : 0, 8 * half),
                      row < end_ ? 16 : 0);
      }
    }
    CommitCopies();
  }

  // Operand B of each slice: for ranks 0 to 7, and then for 8 to 15.
  DEVICE void LoadAdapters() {
#pragma unroll
    for (int strip = 0; strip < kProjections; ++strip) {
      const Matrix& matrix = job_.adapters[strip];
      matrix.Visit<T>([&](auto type) {
        using Stored = decltype(type);
        Stored values[8 * kSlices];
#pragma unroll
        for (int i = 0; i < 8 * kSlices; ++i) {
          const unsigned row = column_ + lane() % 4 * 2 + i / 8 * 16 + i / 2 % 2 * 8 + i % 2;
          const unsigned rank = i / 4 % 2 * 8 + lane() / 4;
          const bool inside = row < job_.width && matrix.Has(row, rank);
          values[i] = inside ? matrix.At<Stored>(group_, row, rank) : Stored{};
        }
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) {
          adapters_[strip][i / 4][i % 4] = NarrowPair<T>(Widen(values[2 * i]) * matrix.scale,
                                                         Widen(values[2 * i + 1]) * matrix.scale);
        }
      });
    }
  }

  DEVICE void Rewrite(uint8_t* stage, unsigned first_row, uint64_t seed) const {
    using Values = Vector<T, 8>;
    const Activation<float> activation(job_.is_gelu);
    ForEachVector(first_row, [&](unsigned offset, unsigned row, unsigned column, bool inside) {
      Values tiles[kInputs];
#pragma unroll
      for (int i = 0; i < kInputs; ++i) tiles[i] = Values::Load(TileOf(stage, i) + offset);
      const float weight = kGrouped && inside ? BitCast<float>(ByRow()[row - first_]) : 1;
      if constexpr (kInputs == 1) {
        if (kGrouped && inside && job_.outputs[0]) tiles[0].Store(At(job_.outputs[0], row, column));
      } else if constexpr (kInputs == 2) {
        tiles[1] =
            Values::From([&](int i) { return weight * activation(tiles[0][i], tiles[1][i]); });
        if (inside && job_.outputs[1]) tiles[1].Store(At(job_.outputs[1], row, column));
      } else {
        Activation<float>::Gradients grads[8];
        float weight_grad = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          grads[i] = activation.Backward(tiles[0][i], tiles[1][i], weight * tiles[2][i]);
          weight_grad += tiles[2][i] * grads[i].act;
        }
        if (kGrouped && job_.weight_grad_parts) {
          static_assert(Gating::kPart == kWarpColumns);
          const uint64_t part = (uint64_t{row} * job_.width + column) / Gating::kPart;
          StoreIf(inside && lane() % 8 == 0, job_.weight_grad_parts + part,
                  WarpSum(weight_grad, 8));
        }
        tiles[0] = Values::From([&](int i) { return grads[i].gate; });
        tiles[1] = Values::From([&](int i) { return grads[i].up; });
        tiles[2] = Values::From([&](int i) { return weight * grads[i].act; });
#pragma unroll
        for (int i = 0; i < 3; ++i) {
          if (inside && job_.outputs[i]) tiles[i].Store(At(job_.outputs[i], row, column));
        }
      }
      if (job_.mask) {
        const Mask::Run kept = job_.mask.At(seed, (uint64_t{row} * job_.width + column) / 8);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) tiles[kInputs - 1].words[pair] &= kept.PairBits(pair);
      }
#pragma unroll
      for (int i = kInputs == 2 ? 1 : 0; i < kInputs; ++i) {
        *reinterpret_cast<uint4*>(TileOf(stage, i) + offset) = BitCast<uint4>(tiles[i]);
      }
    });
    __syncwarp();
  }

  // Loads the strip's tile, unless the strip before had the same.
  template <bool kTransposed>
  static DEVICE void LoadTile(uint32_t (&x)[kSlices][4], uint8_t* stage, int strip) {
    if (kInputs < 3 && strip > 0) return;
    const uint32_t tile = SharedAddress(TileOf(stage, kInputs == 3 ? strip : kInputs - 1));
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      LoadMatrices<kTransposed>(x[slice], tile + Swizzled(lane() % 16, 2 * slice + lane() / 16));
    }
  }

  // `sums` is [strip][warp][half of the ranks][lane]: the accumulators, as the lanes hold them.
  DEVICE void Multiply(uint8_t* stage, float4* sums) {
    uint32_t x[kSlices][4];
#pragma unroll
    for (int strip = 0; strip < kProjections; ++strip) {
      LoadTile<false>(x, stage, strip);
      float acc[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        Mma<T>(acc[i % 2], x[i / 2], adapters_[strip][i / 2] + i % 2 * 2);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[((strip * kWarps + warp()) * 2 + half) * kWarp + lane()] = BitCast<float4>(acc[half]);
      }
    }
#pragma unroll
    for (int strip = 0; strip < (kSumsGrads ? kStrips : 0); ++strip) {
      LoadTile<true>(x, stage, strip);
      uint32_t cofactor[4];
      LoadMatrices<true>(cofactor, SharedAddress(CofactorOf(stage, strip, lane() / 8 % 2,
                                                            lane() / 16 * 8 + lane() % 8)));
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        Mma<T>(grads_[strip][i], cofactor, x[i / 2] + i % 2 * 2);
      }
    }
  }

  // The thread adds up element threadIdx.x % 4 of the fragment of lane `holder`.
  DEVICE void StoreProjections(const float* sums, unsigned first_row) const {
    const unsigned holder = threadIdx.x / 4 % kWarp;
    const unsigned row = first_row + holder / 4 + threadIdx.x / 2 % 2 * 8;
    const unsigned rank = threadIdx.x / (4 * kWarp) * 8 + holder % 4 * 2 + threadIdx.x % 2;
#pragma unroll
    for (int strip = 0; strip < kProjections; ++strip) {
      float sum = 0;
#pragma unroll
      for (int part = 0; part < kWarps; ++part) {
        sum += sums[(strip * kWarps + part) * kThreads + threadIdx.x];
      }
      const uint64_t line = uint64_t{strip * job_.across + across_} * job_.m + row;
      if (row < end_) job_.projected_sums[line * kRankStep + rank] = sum;
    }
  }

  DEVICE void StoreGrads() const {
    const unsigned width = job_.width, g = lane() / 4, column = column_ + lane() % 4 * 2;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const bool is_rank_first = job_.adapters[strip].is_rank_first();
      float* sums = job_.grad_sums + uint64_t{strip * job_.down + down_} * kRankStep * width +
                    (is_rank_first ? g * width + column : column * kRankStep + g);
#pragma unroll
      for (int octet = 0; octet < 2 * kSlices; ++octet) {
        if (column_ + 8 * octet >= width) break;
        const float* own = grads_[strip][octet];
        if (is_rank_first) {
          *reinterpret_cast<float2*>(sums + 8 * octet) = {own[0], own[1]};
          *reinterpret_cast<float2*>(sums + 8 * octet + 8 * width) = {own[2], own[3]};
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[(8 * octet + i % 2) * kRankStep + i / 2 * 8] = own[i];
        }
      }
    }
  }

  const Job& job_;
  const unsigned down_, across_, column_;
  unsigned first_, end_, group_ = 0;
  uint32_t adapters_[kStrips][kSlices][4];
  float grads_[kStrips][2 * kSlices][4] = {};
};

template <typename T, bool kGrouped, int kInputs, int kStrips, int kProjections, bool kSumsGrads>
__global__ void __launch_bounds__(kThreads, kGrouped&& kStrips == 1 ? 2 : 1)
    PassKernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) uint8_t shared[];
  Warp<T, kInputs, kStrips, kProjections, kSumsGrads, kGrouped>(job).Run(shared);
}

template <typename T, bool kGrouped, int kStrips = 1>
auto KernelFor(const PassPlan& plan) -> void (*)(Job) {
  if constexpr (kStrips < PassPlan::kMostStrips) {
    if (plan.count > kStrips) return KernelFor<T, kGrouped, kStrips + 1>(plan);
  }
  if (plan.inputs == 3) return PassKernel<T, kGrouped, 3, 3, 2, true>;
  if (plan.inputs == 2) return PassKernel<T, kGrouped, 2, kStrips, kStrips, false>;
  if (!plan.sums_grads) return PassKernel<T, kGrouped, 1, kStrips, kStrips, false>;
  return plan.projections ? PassKernel<T, kGrouped, 1, 1, 1, true>
                          : PassKernel<T, kGrouped, 1, kStrips, 0, true>;
}

Job JobOf(const Pass& pass, const PassPlan& plan) {
  Job job{{plan.strips[0].x}};
  if (const auto& gating = pass.gating) {
    job.inputs[0] = gating->gate, job.inputs[1] = gating->up, job.inputs[2] = gating->act_grad;
    job.outputs[0] = gating->gate_grad, job.outputs[1] = gating->up_grad;
    job.outputs[plan.inputs - 1] = gating->act;
    job.is_gelu = gating->is_gelu;
    job.by_row = gating->row_weights, job.weight_grad_parts = gating->weight_grad_parts;
  }
  if (const auto& gather = pass.gather) {
    job.inputs[0] = gather->from, job.outputs[0] = gather->to, job.by_row = gather->rows;
  }
  job.bands = plan.BandsOf(pass);
  job.mask = plan.strips[plan.count - 1].mask;
  job.m = pass.m, job.width = plan.width, job.stages = plan.stages;
  job.across = plan.across, job.down = plan.down, job.rows = plan.rows;
  for (int i = 0; i < plan.count; ++i) {
    job.adapters[i] = Matrix(plan.strips[i].adapter), job.cofactors[i] = plan.strips[i].cofactor;
  }
  job.projected_sums = plan.projected_sums, job.grad_sums = plan.grad_sums;
  return job;
}

}  // namespace

Status Launch(const Pass& pass, const Queue& queue) {
  Arena arena(queue.workspace);
  const PassPlan plan(pass, queue.gpu, arena);
  const Grid grid{plan.across * plan.down, kThreads, plan.shared_bytes, 1, Start::kEarly};
  RETURN_IF_ERROR(DispatchHalf(pass.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = pass.groups ? KernelFor<T, true>(plan) : KernelFor<T, false>(plan);
    return LaunchKernel(kernel, grid, queue, JobOf(pass, plan));
  }));
  return LaunchFinish(pass, plan, queue);
}

}  // namespace paddle_ext::lora
