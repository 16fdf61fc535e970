// Runs an adapter's work with the fused kernels where they apply, and otherwise as GEMMs.
#pragma once

#include "lora/pass.h"
#include "op/elementwise.h"

namespace paddle_ext::lora {

// Runs the pass as one kernel, if there is one for all of it.
bool TryFused(const Call& call, const Pass& pass);

// Runs any gather or gating by itself, and then the products in as few kernels as it can.
void RunPass(const Call& call, const Pass& pass);

// A pass with a gating, as one kernel if it can. That need not store act, unless others read it.
void RunGating(const Call& call, const Pass& pass, bool reads_act);

void RunMaskedUpdate(const Call& call, const MaskedUpdate& update);

}  // namespace paddle_ext::lora
