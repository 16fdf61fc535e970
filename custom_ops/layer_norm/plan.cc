// How rows are shared out among threads, blocks and clusters. Pure functions of sizes and the GPU.
#include "layer_norm/layer_norm.h"

namespace paddle_ext::layer_norm {
namespace {

const KernelName kFastKernel{"fast"}, kClusterKernel{"fast, cluster"}, kGenericKernel{"generic"};

int VectorSize(const NormProblem& norm) { return kVectorBytes / SizeOf(norm.dtype); }
bool IsRagged(const NormProblem& norm) { return norm.width % VectorSize(norm) != 0; }
// A row whose width is not a whole number of vectors may start anywhere in its first vector.
int64_t Windows(const NormProblem& norm) {
  return CeilDiv(norm.width + (IsRagged(norm) ? VectorSize(norm) - 1 : 0), VectorSize(norm));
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

Teams PlanFast(const LayerNorm& norm, const Gpu& gpu) {
  return MakeTeams(CeilDiv(Windows(norm), kForwardVectors), 128, norm.rows, gpu);
}

FastBackwardPlan PlanFast(const LayerNormGrad& norm, const Gpu& gpu) {
  // Each tensor that is read has its ring. The sums of a block's teams later reuse the space.
  const int ring_bytes = (norm.adds() ? 3 : 2) * kBackwardStages * kBackwardVectors * kVectorBytes;
  const int block_threads = Min(kMaxTeamLanes, gpu.dynamic_shared_bytes() / ring_bytes);
  const Teams teams =
      MakeTeams(CeilDiv(Windows(norm), kBackwardVectors), block_threads, norm.rows, gpu);
  if (!teams || teams.threads() * ring_bytes > gpu.dynamic_shared_bytes()) return {};

  // Launch one block for each SM, and enough teams that the row stride can be a multiple of the
  // vector size (backward_fast.cu).
  const int64_t clusters = Max(gpu.sm_count / teams.cluster, VectorSize(norm));
  return {teams, static_cast<int>(Min(clusters, CeilDiv(norm.rows, teams.teams))),
          teams.threads() * ring_bytes};
}

Teams PlanGenericRows(const NormProblem& norm, const Gpu& gpu) {
  const int64_t threads = Clamp(Windows(norm) / 4, kWarp, kMaxTeamLanes * MaxCluster(gpu));
  return MakeTeams(threads, 0, norm.rows, gpu);
}

GenericBackwardPlan PlanGeneric(const LayerNormGrad& norm, const Gpu& gpu, Arena& arena) {
  const int64_t tiles = CeilDiv(IsRagged(norm) ? norm.width : Windows(norm), kGenericColumnThreads);
  const int64_t slabs = Clamp(8 * gpu.sm_count / tiles, 1, CeilDiv(norm.rows, 8));
  return {tiles, slabs, arena.Take<double>(2 * Min(norm.rows, kGenericBatch)),
          arena.Take(PartialBytes(norm, slabs))};
}

Choice Choose(const LayerNorm& norm, const Gpu& gpu) {
  if (!UsesFast(norm, gpu)) return {kGenericKernel};
  return {PlanFast(norm, gpu).cluster > 1 ? kClusterKernel : kFastKernel};
}

Choice Choose(const LayerNormGrad& norm, const Gpu& gpu) {
  if (UsesFast(norm, gpu)) {
    const FastBackwardPlan plan = PlanFast(norm, gpu);
    return {plan.cluster > 1 ? kClusterKernel : kFastKernel, PartialBytes(norm, plan.clusters)};
  }
  Arena arena;
  PlanGeneric(norm, gpu, arena);
  return {kGenericKernel, arena.bytes()};
}

}  // namespace paddle_ext::layer_norm
