// Layers that share their input x[m, K], as q, k and v do; or one layer alone.
//
// Their adapters meet x in one pass in each direction. In the backward, their dh lie side by side,
// as do their rounded A, so the sum of their updates is one product, which joins the first layer's
// GEMM. Each further GEMM adds to the same gradient of x.
//
// All activations have the GEMMs' dtype and the layers' stored sizes. Stacks have the same groups.
#pragma once

#include "layers/layer.h"
#include "lora/run.h"

namespace paddle_ext::layers {

using Layers = std::vector<Layer>;

// Each checks the layers, and that they suit each other.
Dtype CheckDtypes(const Layers& layers, const Arg& x);
void CheckShapes(Layers& layers);

// The last size of `hidden`, which holds each adapter's h[m, rank], one after the other.
int64_t TotalRank(const Layers& layers);

class Siblings {
 public:
  // x is the rows from `first_row` on of what dropout's masks cover.
  Siblings(const Call& call, const Layers& layers, Dtype dtype, int64_t m, void* hidden,
           int64_t first_row = 0);

  // The forward is a pass with these products, and then each layer's Multiply.
  std::vector<lora::Products> Projections(const void* x);
  void Multiply(size_t layer, const void* x, void* out) const;

  // Writes f(gate) * up, where gate and up are two layers or the two halves of one, by running the
  // activation in the GEMM's epilogue. Returns false, having done nothing, if it cannot.
  bool TryGated(const void* x, void* act, bool is_gelu) const;

  // The backward starts with this. Then come a pass with each layer's OutGradProducts, and in any
  // order the three after that.
  void StartBackward(bool wants_x);
  std::vector<lora::Products> OutGradProducts(size_t layer, const void* dy) const;
  void InputGrad(const std::vector<const void*>& dys, void* dx) const;
  std::vector<lora::Products> InputProducts(const void* x) const;
  void BaseGrads(size_t layer, const void* x, const void* dy) const;

  // Whether the last two read x.
  bool ReadsInput() const;

  void Run(std::vector<lora::Products> products) const {
    lora::RunPass(call_, {dtype_, m_, std::move(products), groups()});
  }

 private:
  const TokenGroups& groups() const { return layers_[0].groups; }
  int64_t RanksBefore(size_t layer) const;
  Rows Hidden(size_t layer) const;
  std::pair<Problem, LowRankUpdate> Forward(size_t layer, const void* x, void* out) const;

  const Call& call_;
  const Layers& layers_;
  const Dtype dtype_;
  const int64_t m_, k_, rank_, first_row_;
  void* const hidden_;
  std::vector<void*> rounded_b_;
  Rows hidden_grad_, rounded_a_;  // [m, rank_] and [k_, rank_], or null where nothing reads them.
};

// The whole forward and backward of such layers, on an op's own tensors. An absent out_grad counts
// as zeros. `read_x` gives x in the GEMMs' dtype, and is called only if a gradient needs that.
void Project(const Call& call, const Layers& layers, const std::vector<const Arg*>& outs);
void ProjectGrad(const Call& call, const Layers& layers, Dtype dtype, int64_t m,
                 const std::vector<const Arg*>& out_grads,
                 const std::function<const void*()>& read_x);

}  // namespace paddle_ext::layers
