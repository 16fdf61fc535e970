// Layer norm and RMS norm over the rows of x[rows, width], and their gradients.
//
//   normalized = (x - mean) * rstd        rstd = 1 / sqrt(variance + epsilon)
//   out        = normalized * scale + bias
//
// With g = out_grad * scale:
//   x_grad     = rstd * (g - rowmean(g) - normalized * rowmean(g * normalized))
//   scale_grad = column sums of out_grad * normalized
//   bias_grad  = column sums of out_grad
//
// RMS norm has no `mean`: it is taken as zero, and so is rowmean(g).
#pragma once

#include "common/gpu.h"

namespace paddle_ext::layer_norm {

// kFast keeps a row on chip and reads it once. kGeneric reads it twice and takes any width.
enum class NormVariant { kAuto, kFast, kGeneric };

struct NormProblem {
  Dtype dtype, param_dtype;
  int64_t rows, width;
  double epsilon;
  NormVariant variant;
};

// Any tensor but x, out and variance may be null. Statistics have the accumulator's type.
struct LayerNorm : NormProblem {
  const void *x, *residual, *scale, *bias;
  void* sum;  // x + residual, rounded; this is then what is normalized.
  void *out, *mean, *variance;
  bool variance_is_rstd;
};

struct LayerNormGrad : NormProblem {
  const void *x, *scale, *mean, *variance, *out_grad;
  const void* sum_grad;  // Added to x_grad.
  bool variance_is_rstd;
  void *x_grad, *residual_grad;  // The same values. Paddle adds in place, so each needs its own.
  void *scale_grad, *bias_grad;

  bool adds() const { return sum_grad || residual_grad; }
  HOST_DEVICE bool wants_x() const { return x_grad || residual_grad; }
  HOST_DEVICE bool wants_params() const { return scale_grad || bias_grad; }
};

// A row belongs to a team: `lanes` threads in each of `cluster` blocks. `lanes` is a power of two
// from 2 up, or a multiple of the warp, and a block holds `teams` teams.
struct Teams {
  int lanes = 0, teams = 1, cluster = 1;

  explicit operator bool() const { return lanes > 0; }
  HOST_DEVICE int threads() const { return lanes * teams; }
};

inline constexpr int kMaxCluster = 8;
inline constexpr int kMaxTeamLanes = 512;

inline constexpr int kForwardVectors = 5;  // A thread's largest share of a row, in 16-byte vectors.
inline constexpr int kGradVectors = 2;

struct FastGradPlan : Teams {
  int clusters;  // The most that are launched; each writes one row of partial sums.
  int shared_bytes;
  bool evicts_first;  // Whether L2 should drop the inputs before anything else.
};

inline constexpr int kStripsGradVectors = 4, kMaxStripVectors = 8;

struct StripsGradPlan : Teams {
  int strips, strip_vectors;  // The blocks that sum columns, and the width of each.
};

// The generic backward holds the sums of this many rows at once.
inline constexpr int kGenericBatch = 1 << 14;
inline constexpr int kGenericColumnThreads = 128;

struct GenericGradPlan {
  int64_t tiles, splits;
  void *row_means, *partials;
};

// Whether the fast forward takes a row one element at a time.
bool IsReadByElement(const LayerNorm& norm);

// A fast plan converts to false where a row does not fit in registers, and a plan of strips where
// that kernel is not the fastest.
Teams PlanFast(const LayerNorm& norm, const Gpu& gpu);
FastGradPlan PlanFast(const LayerNormGrad& norm, const Gpu& gpu);
StripsGradPlan PlanStrips(const LayerNormGrad& norm, const Gpu& gpu);
Teams PlanGenericRows(const NormProblem& norm, const Gpu& gpu);
GenericGradPlan PlanGeneric(const LayerNormGrad& norm, const Gpu& gpu, Arena& arena);

template <typename Norm>
bool UsesFast(const Norm& norm, const Gpu& gpu) {
  return norm.variant != NormVariant::kGeneric && PlanFast(norm, gpu);
}

Choice Choose(const LayerNorm& norm, const Gpu& gpu);
Choice Choose(const LayerNormGrad& norm, const Gpu& gpu);

void RunOnCpu(const LayerNorm& norm);
void RunOnCpu(const LayerNormGrad& norm);

Status LaunchFast(const LayerNorm& norm, const Queue& queue);
Status LaunchFast(const LayerNormGrad& norm, const Queue& queue);
Status LaunchStrips(const LayerNormGrad& norm, const Queue& queue);
Status LaunchGeneric(const LayerNorm& norm, const Queue& queue);
Status LaunchGeneric(const LayerNormGrad& norm, const Queue& queue);

inline Status Launch(const LayerNorm& norm, const Queue& queue) {
  return UsesFast(norm, queue.gpu) ? LaunchFast(norm, queue) : LaunchGeneric(norm, queue);
}

inline Status Launch(const LayerNormGrad& norm, const Queue& queue) {
  if (PlanStrips(norm, queue.gpu)) return LaunchStrips(norm, queue);
  return UsesFast(norm, queue.gpu) ? LaunchFast(norm, queue) : LaunchGeneric(norm, queue);
}

}  // namespace paddle_ext::layer_norm
