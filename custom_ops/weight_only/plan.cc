// The choice of kernel for a weight-only product. Pure functions of sizes and the GPU.
#include "common/tune.h"
#include "weight_only/weight_only.h"

namespace paddle_ext {

int64_t PanelWidth(const WeightOnlyGemm& gemm) {
  const int64_t kPanelBytes = int64_t{Tune("PB", 47)} << 20;
  const int64_t fits = kPanelBytes / (2 * Max(gemm.depth(), 1));
  if (gemm.width() <= fits) return gemm.width();
  // Equal panels of whole cuBLAS tiles, or of whole packed tiles when the weight is very deep.
  const int64_t unit = fits >= 1024 ? Tune("PU", 1024) : kTileDepth,
                widest = Max(fits / unit, 1) * unit;
  return RoundUp(CeilDiv(gemm.width(), CeilDiv(gemm.width(), widest)), unit);
}

Choice Choose(const WeightOnlyGemm& gemm, const Gpu&) {
  return {"dequantize, cuBLASLt", kGemmWorkspaceBytes + PanelWidth(gemm) * gemm.depth() * 2};
}

}  // namespace paddle_ext
