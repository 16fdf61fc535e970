// The fused mainloop for the forward of up to 16 tokens on Hopper, for the 2-bit formats and for
// experts: out^T = A @ in^T, with A dequantized in registers (tile.cuh).
//
// So few tokens leave the tensor cores idle. What counts is the instructions for each weight, and
// wgmma's fences and waits are too many, so this uses mma.sync. TMA fills a ring of stages that are
// four chunks deep (tma_pipeline.cuh). A warp takes four fragments of one chunk, which all use the
// same registers of tokens. At the end of a work tile, the team of four warps that share those
// fragments adds up its sums in shared memory.
//
//                      chunk 0   chunk 1   chunk 2   chunk 3
//     rows 0 to 63     warp 0    warp 1    warp 2    warp 3
//     rows 64 to 127   warp 4    warp 5    warp 6    warp 7
//
// For one matrix (Tile::kLevels), the weights are never formed. Decode gives level + kOffset, in
// whatever order of k suits the format, and a chunk's sums are then corrected in fp32:
//
//   sum += scale * (the sum over k of (level + kOffset) * in - the sum over k of kOffset * in)
//
// The weights are thus not rounded to T. Such a Decoder also has:
//
//   kOffset                      a small integer, or 0
//   Scale(half)                  the scale of that half's row, in the chunk that was loaded
//   LoadTokens(in, octet, b)     a chunk's B fragments for eight tokens, in Decode's order of k
#pragma once

#include "quantized_gemm/tma_pipeline.cuh"

namespace paddle_ext::quantized_gemm {

template <typename Kernel, typename Tile>
struct GemvConsumer {
  using T = typename Tile::T;
  using Decoder = DecoderOf<Kernel, Tile>;
  using Accumulators = typename Tile::Accumulators;
  static constexpr bool kMovesRegisters = false;
  static constexpr int kThreads = (Tile::kWarps + 1) * kWarp, kOctets = Tile::kTokens / 8;
  static constexpr int kTeam = Tile::kChunks;  // These many warps share as many fragments.
  static_assert(Tile::kWarps == kTileFragments);
  using Sums = float4[kTileFragments][kTeam][kOctets][kWarp];

  Ring<Kernel, Tile, sizeof(Sums)> ring;
  Sums sums;

  DEVICE void Run(const Kernel& kernel, const Plan& plan, float4* partials) {
    const unsigned warp = Uniform(threadIdx.x / kWarp), member = warp % kTeam;
    typename decltype(ring)::Position at;
    ForEachWorkTile<Tile>(kernel, plan, [&](const WorkTile& work) {
      Decoder decoders[kTeam];
#pragma unroll
      for (int f = 0; f < kTeam; ++f) {
        decoders[f].Start(kernel.weight, Tile::OriginOf(work, 0), 16 * (warp - member + f));
      }
      Accumulators acc[kTeam] = {};
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, at.Advance()) {
        const auto& stage = ring.stages[at.stage];
        ring.full[at.stage].Wait(at.parity);
        const Tokens tokens(stage.in[member]);
#pragma unroll
        for (int f = 0; f < kTeam; ++f) {
          decoders[f].Load(kernel.weight, Tile::OriginOf(work, step), stage.packed, member);
          MultiplyChunk(decoders[f], tokens, acc[f]);
        }
        FenceBeforeTma();  // Or the next copy could overtake a read of this stage.
        __syncwarp();
        if (Lane::index() == 0) ring.empty[at.stage].Arrive();
      }
      Accumulators whole = {};
      SumOverTeam(acc, warp, whole);
      AddUpdate<Tile>(whole, kernel, work, 16 * warp);
      ring.Finish(whole, kernel, plan, work, partials);
    });
  }

 private:
  // One chunk of the tokens, as B fragments; and for levels, the sums that cancel their offset.
  struct Tokens {
    uint32_t b[kOctets][8];
    Accumulators start = {};

    template <typename Box>
    DEVICE explicit Tokens(const Box& in) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if constexpr (Tile::kLevels) {
          Decoder::LoadTokens(in, octet, b[octet]);
          if constexpr (Decoder::kOffset > 0) {
            constexpr uint32_t kMinus = Pairs<T>::kSign | Pairs<T>::Integer(Decoder::kOffset);
            const uint32_t a[4] = {kMinus, kMinus, kMinus, kMinus};
#pragma unroll
            for (int slice = 0; slice < 4; ++slice)
              Mma<T>(start + 4 * octet, a, b[octet] + 2 * slice);
          }
        } else {
          const unsigned token = 8 * octet + Lane::index() % 8, byte = Lane::index() / 8 * 16;
          LoadMatrices(b[octet], in.Address(token, byte));
          LoadMatrices(b[octet] + 4, in.Address(token, byte + 64));
        }
      }
    }
  };

  static DEVICE void MultiplyChunk(const Decoder& decoder, const Tokens& tokens,
                                   Accumulators& acc) {
    Accumulators unscaled;
    memcpy(unscaled, tokens.start, sizeof(unscaled));
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      uint32_t a[4];
      decoder.Decode(slice, a);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        Mma<T>((Tile::kLevels ? unscaled : acc) + 4 * octet, a, tokens.b[octet] + 2 * slice);
      }
    }
    if constexpr (Tile::kLevels) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) acc[i] += unscaled[i] * decoder.Scale(i % 4 / 2);
    }
  }

  // Leaves warp w with the whole sums of fragment w.
  DEVICE void SumOverTeam(const Accumulators (&acc)[kTeam], unsigned warp, Accumulators& whole) {
    const unsigned member = warp % kTeam;
    const auto meet = [&] { SyncNamed(1, Tile::kWarps * kWarp); };
    meet();  // The sums of the work tile before have been read.
#pragma unroll
    for (int i = 0; i < kTeam * kOctets; ++i) {
      const float* own = acc[i / kOctets] + i % kOctets * 4;
      sums[warp - member + i / kOctets][member][i % kOctets][Lane::index()] = {own[0], own[1],
                                                                               own[2], own[3]};
    }
    meet();
#pragma unroll
    for (int i = 0; i < kTeam * kOctets; ++i) {
      const float4 part = sums[warp][i / kOctets][i % kOctets][Lane::index()];
      float* own = whole + i % kOctets * 4;
      own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
    }
  }
};

}  // namespace paddle_ext::quantized_gemm
