// How rows are shared out among threads, blocks and clusters. Pure functions of sizes and the GPU.
#include "layer_norm/layer_norm.h"

namespace paddle_ext::layer_norm {
namespace {

const KernelName kFastKernel{"fast"}, kClusterKernel{"fast, cluster"}, kGenericKernel{"generic"},
    kStripsKernel{"rows and strips"};

// Up to this size, L2 can keep most of x_grad for the next op, if the inputs make room for it. Past
// it, evicting them first costs 5%, unless they were prefetched.
constexpr int kCachedBytesPerSm = 256 << 10;

// Where the kernel of strips wins on an H100. A strip is one block's work, so its rows must be few.
// Twice as many pay at middle widths. Without strips, it needs rows that keep a team busy.
constexpr int kMostStripRowsPerSm = 8;
constexpr int kMiddleVectorsAbove = 64, kMiddleVectorsUpTo = 128;
constexpr int kFewestVectorsWithoutStrips = 96;

int VectorSize(const NormProblem& norm) { return kVectorBytes / SizeOf(norm.dtype); }
bool IsRagged(const NormProblem& norm) { return norm.width % VectorSize(norm) != 0; }
// A row whose width is not a whole number of vectors may start anywhere in its first vector.
int64_t Windows(const NormProblem& norm) {
  return CeilDiv(norm.width + (IsRagged(norm) ? VectorSize(norm) - 1 : 0), VectorSize(norm));
}
int64_t BytesPerSm(const NormProblem& norm, const Gpu& gpu) {
  return norm.rows * norm.width * SizeOf(norm.dtype) / gpu.sm_count;
}
int MaxCluster(const Gpu& gpu) { return gpu.arch >= 90 ? kMaxCluster : 1; }

// Teams of at least `threads` threads, packed into blocks of up to `block_threads`. Few rows are
// spread over the SMs before they are packed.
Teams MakeTeams(int64_t threads, int block_threads, int64_t rows, const Gpu& gpu) {
  const int64_t cluster = Min(NextPowerOfTwo(CeilDiv(threads, kMaxTeamLanes)), MaxCluster(gpu));
  const int64_t share = CeilDiv(threads, cluster);
  if (share > kMaxTeamLanes) return {};
  const int lanes = share < kWarp ? NextPowerOfTwo(Max(share, 2)) : RoundUp(share, kWarp);
  const int teams = cluster > 1 ? 1 : Clamp(CeilDiv(rows, gpu.sm_count), 1, block_threads / lanes);
  return {lanes, static_cast<int>(RoundUp(teams, CeilDiv(kWarp, lanes))),
          static_cast<int>(cluster)};
}

int64_t PartialBytes(const LayerNormGrad& norm, int64_t rows) {
  return norm.wants_params() ? rows * 2 * norm.width * SizeOf(AccumulatorOf(norm.dtype)) : 0;
}

}  // namespace

bool IsReadByElement(const LayerNorm& norm) {
  return IsRagged(norm) && norm.width <= kForwardVectors * VectorSize(norm);
}

Teams PlanFast(const LayerNorm& norm, const Gpu& gpu) {
  if (IsReadByElement(norm))
    return MakeTeams(CeilDiv(norm.width, kForwardVectors), 128, norm.rows, gpu);
  // Each lane of a team can take one element from either end of a ragged row (forward.cu).
  const auto with = [&](int vectors) {
    const int64_t threads = CeilDiv(norm.width / VectorSize(norm), vectors);
    return MakeTeams(Max(threads, IsRagged(norm) ? VectorSize(norm) : 1), 128, norm.rows, gpu);
  };
  // A thread's last vector is used only where that lets an SM's 1024 threads hold more rows.
  const auto rows_held = [](const Teams& teams) {
    return teams ? 2 * kMaxTeamLanes / teams.lanes * kMaxCluster / teams.cluster : 0;
  };
  const Teams loose = with(kForwardVectors - 1), tight = with(kForwardVectors);
  return rows_held(tight) > rows_held(loose) ? tight : loose;
}

FastGradPlan PlanFast(const LayerNormGrad& norm, const Gpu& gpu) {
  // A thread's two fp32 sums for each element. They take the place of its share of the next row.
  constexpr int kThreadBytes = 2 * kGradVectors * 2 * kVectorBytes;
  const Teams teams =
      MakeTeams(CeilDiv(Windows(norm), kGradVectors), kMaxTeamLanes, norm.rows, gpu);
  if (!teams) return {};

  // Launch one block for each SM, and enough teams that the row stride can be a multiple of the
  // vector size (layer_norm_grad_fast.cu).
  const int64_t clusters = Max(gpu.sm_count / teams.cluster, VectorSize(norm));
  return {teams, static_cast<int>(Min(clusters, CeilDiv(norm.rows, teams.teams))),
          teams.threads() * kThreadBytes,
          gpu.arch >= 90 || BytesPerSm(norm, gpu) <= kCachedBytesPerSm};
}

StripsGradPlan PlanStrips(const LayerNormGrad& norm, const Gpu& gpu) {
  if (norm.variant != NormVariant::kAuto || IsRagged(norm)) return {};
  const int64_t vectors = Windows(norm), bytes = BytesPerSm(norm, gpu);
  const bool is_short = norm.rows <= kMostStripRowsPerSm * gpu.sm_count;
  const bool has_strips = norm.wants_params(),
             is_middling = norm.rows <= 2 * kMostStripRowsPerSm * gpu.sm_count &&
                           vectors > kMiddleVectorsAbove && vectors <= kMiddleVectorsUpTo;
  const bool wins = has_strips ? (is_short || is_middling) && bytes <= kCachedBytesPerSm / 2
                               : bytes > kCachedBytesPerSm &&
                                     vectors >= kFewestVectorsWithoutStrips && !norm.adds();
  const int block_threads = !has_strips ? 128 : is_short ? 256 : kMaxTeamLanes;
  const Teams teams =
      MakeTeams(CeilDiv(vectors, kStripsGradVectors), block_threads, INT32_MAX, gpu);
  if (!wins || !teams || teams.cluster > 1) return {};
  const int strip = Clamp(NextPowerOfTwo(CeilDiv(vectors, gpu.sm_count)), 2, kMaxStripVectors);
  return {teams, has_strips ? static_cast<int>(CeilDiv(vectors, strip)) : 0, strip};
}

Teams PlanGenericRows(const NormProblem& norm, const Gpu& gpu) {
  const int64_t threads = Clamp(Windows(norm) / 4, kWarp, kMaxTeamLanes * MaxCluster(gpu));
  return MakeTeams(threads, 0, norm.rows, gpu);
}

GenericGradPlan PlanGeneric(const LayerNormGrad& norm, const Gpu& gpu, Arena& arena) {
  const int64_t tiles = CeilDiv(IsRagged(norm) ? norm.width : Windows(norm), kGenericColumnThreads);
  const int64_t splits = Clamp(8 * gpu.sm_count / tiles, 1, CeilDiv(norm.rows, 8));
  return {tiles, splits, arena.Take<double>(2 * Min(norm.rows, kGenericBatch)),
          arena.Take(PartialBytes(norm, splits))};
}

Choice Choose(const LayerNorm& norm, const Gpu& gpu) {
  if (!UsesFast(norm, gpu)) return {kGenericKernel};
  return {PlanFast(norm, gpu).cluster > 1 ? kClusterKernel : kFastKernel};
}

Choice Choose(const LayerNormGrad& norm, const Gpu& gpu) {
  if (PlanStrips(norm, gpu)) return {kStripsKernel};
  if (UsesFast(norm, gpu)) {
    const FastGradPlan plan = PlanFast(norm, gpu);
    return {plan.cluster > 1 ? kClusterKernel : kFastKernel, PartialBytes(norm, plan.clusters)};
  }
  Arena arena;
  PlanGeneric(norm, gpu, arena);
  return {kGenericKernel, arena.bytes()};
}

}  // namespace paddle_ext::layer_norm
