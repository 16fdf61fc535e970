// The time of each way to run a quantized GEMM, in SM cycles.
//
// The constants are least-squares fits to every plan's time at random sizes on an H100. There the
// plan that the model chooses is on average 1% slower than the best with wgmma, and 2% with
// mma.sync. For another GPU, the terms that wait for memory or for the tensor cores are scaled by
// its rates, which no measurement has confirmed.
#pragma once

#include <algorithm>

#include "quantized_gemm/plan.h"

namespace paddle_ext::quantized_gemm {

// Hopper's mainloop needs sm_90a, and fills that GPU's shared memory.
inline bool IsHopper(const Gpu& gpu) { return gpu.arch == 90; }

// It sizes its ring of stages so that its blocks fit. The mma.sync mainloop has a fixed ring, so on
// a GPU with little shared memory fewer blocks may be resident than its tile asks for.
inline int BlocksPerSm(const Plan& plan, const FormatCost& cost, const Gpu& gpu) {
  const TileShape tile = plan.shape();
  if (plan.mainloop != Mainloop::kMma) return tile.blocks_per_sm;
  const int bytes = MmaStages(tile, cost) * MmaStageBytes(tile, cost);
  return Clamp(gpu.BlocksPerSm(bytes), 1, tile.blocks_per_sm);
}

class CostModel {
 public:
  // Every Hopper GPU is planned as an H100, so that they all give the same bits.
  CostModel(const Problem& problem, const FormatCost& cost, const Gpu& gpu)
      : problem_(problem), cost_(cost), gpu_(gpu), rates_(IsHopper(gpu) ? kH100Rates : gpu.rates) {}

  // For 16 of the depth of a tile that is kTileWidth wide.
  double Slice(const Plan& plan) const {
    const double tokens = plan.shape().tokens;
    if (plan.mainloop == Mainloop::kMma) {
      const double slower = std::max(1 / rates_.fmas - 1 / kMmaSyncFmas, 0.0f);
      return (Mma::kToken + 16 * kTileWidth * slower / Mma::kTensorShare) * tokens +
             Mma::kDequantize * cost_.cycles;
    }
    // Either the tensor cores or the dequantizing set the pace, and part of the other is exposed.
    return std::max(Wgmma::kToken * tokens + Wgmma::kExposedDequantize * cost_.cycles,
                    Wgmma::kExposedToken * tokens + cost_.cycles);
  }

  double WholeTile(const Plan& plan) const {
    return plan.steps * Step(plan) + Epilogue(plan) / plan.shape().blocks_per_sm;
  }

  double Fused(const Plan& plan) const {
    return plan.mainloop == Mainloop::kMma ? WithMma(plan) : WithWgmma(plan);
  }

  double Cublas(bool has_update) const {
    constexpr double kLaunch = 5400, kTerm = 5.73e-4, kPanelByte = 0.139;
    const double weights = 1.0 * problem_.depth * problem_.width;
    const double bytes =
        2 * weights + WeightBytes() + has_update * 2.0 * problem_.m * problem_.width;
    return kLaunch * (1 + has_update) + Moving(kPanelByte * bytes) +
           kTerm * weights * problem_.m * kH100Rates.fmas / rates_.fmas / gpu_.sm_count;
  }

 private:
  struct Wgmma {
    static constexpr double kToken = 0.915, kExposedToken = 0.723, kExposedDequantize = 0.667;
    // Blocks that start early land on the first SMs to become free, so they seldom run alone.
    static constexpr double kSparseWaveBlocks = 1.15;
    // A narrow tile of a backward reads runs of only 128 bytes, which memory serves more slowly.
    static constexpr double kNarrowWeightByte = 0.03;
    static constexpr double kClusterSum = 4320, kClusterSumToken = 13;
    static constexpr double kReduceLaunch = 3640, kPartialByte = 0.088;
  };

  struct Mma {
    static constexpr double kToken = 1.59, kDequantize = 0.54;
    // The time that a wave of blocks waits, in units of one block's work.
    static constexpr double kStalls = 0.56;
    static constexpr double kReduceLaunch = 2700, kPartialByte = 0.028, kExposedWeightByte = 0.023;
    // How busy tensor cores that are slower than the H100's are taken to be. It is an estimate.
    static constexpr double kTensorShare = 0.9;
  };

  static constexpr double kEpilogue = 1290, kEpilogueToken = 3.5;
  static constexpr double kWeightByte = 0.098;
  // Among plans that wait for memory, the one with less to multiply is still a little better.
  static constexpr double kTieBreak = 0.01;

  double WithWgmma(const Plan& plan) const {
    const int resident = plan.shape().blocks_per_sm;
    double multiplying = 0, others = 0;
    const auto add = [&](int64_t count, int64_t steps, int stores) {
      const int64_t waves = CeilDiv(count, gpu_.sm_count * resident);
      const bool is_sparse = resident > 1 && 2 * count <= gpu_.sm_count;
      multiplying += waves * (is_sparse ? Wgmma::kSparseWaveBlocks : resident) * steps * Step(plan);
      others += waves * stores * Epilogue(plan);
    };
    add(plan.whole_tiles() * plan.cluster, CeilDiv(plan.steps, plan.cluster), 1);
    if (problem_.backward && plan.shape().is_narrow())
      others += Moving(Wgmma::kNarrowWeightByte * WeightBytes());
    if (plan.cluster > 1) {
      others += CeilDiv(plan.blocks, gpu_.sm_count) *
                (Wgmma::kClusterSum + Wgmma::kClusterSumToken * plan.shape().tokens);
    }
    if (plan.shares > 0) {
      add(plan.shares, plan.steps_in_share(), 1 + Straddles(plan));
      others += Wgmma::kReduceLaunch + Moving(Wgmma::kPartialByte * PartialTraffic(plan));
    }
    return OrMemory(multiplying) + others;
  }

  double WithMma(const Plan& plan) const {
    const auto running = [&](int64_t count, int64_t steps) {
      const int64_t on_an_sm = CeilDiv(count, gpu_.sm_count);
      const int64_t waves = CeilDiv(on_an_sm, BlocksPerSm(plan, cost_, gpu_));
      return (on_an_sm + Mma::kStalls * waves) * steps * Step(plan);
    };
    double multiplying = running(plan.whole_tiles(), plan.steps), others = 0;
    if (plan.shares > 0) {
      multiplying += running(plan.shares, plan.steps_in_share());
      others = Mma::kReduceLaunch + Straddles(plan) * Epilogue(plan) +
               Moving(Mma::kPartialByte * PartialTraffic(plan));
    }
    return OrMemory(multiplying + Moving(Mma::kExposedWeightByte * WeightBytes())) + others;
  }

  double Step(const Plan& plan) const {
    return Slice(plan) * plan.shape().depth / 16 * plan.shape().width / kTileWidth;
  }
  static double Epilogue(const Plan& plan) {
    return kEpilogue + kEpilogueToken * plan.shape().tokens;
  }

  // Whether some shares have parts of two tiles.
  static bool Straddles(const Plan& plan) { return plan.shares % plan.split_tiles != 0; }
  static double PartialTraffic(const Plan& plan) {
    const double slots = plan.shares + Straddles(plan) * plan.split_tiles;
    return slots * plan.shape().tokens * kTileWidth * sizeof(float);
  }

  double WeightBytes() const { return 1.0 * cost_.read_bits / 8 * problem_.depth * problem_.width; }
  // All the SMs share what would take one of an H100's this many cycles.
  double Moving(double cycles) const {
    return cycles * kH100Rates.bytes / rates_.bytes / gpu_.sm_count;
  }
  double OrMemory(double multiplying) const {
    return std::max(multiplying, Moving(kWeightByte * WeightBytes()) + kTieBreak * multiplying);
  }

  const Problem& problem_;
  const FormatCost& cost_;
  const Gpu& gpu_;
  Rates rates_;
};

}  // namespace paddle_ext::quantized_gemm
