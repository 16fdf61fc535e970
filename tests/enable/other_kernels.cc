// Changes Paddle's fp32 CPU layer norm, as a release that we have never run might.
#include <cmath>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

phi::Kernel& LayerNorm() {
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32);
  return phi::KernelFactory::Instance().kernels()["layer_norm"][key];
}

// For rows of this width, maps each element of an output after the kernel has run. Only the entry
// that executors call is changed.
void MapOutput(int output, int width, float (*map)(float)) {
  const phi::Kernel old = LayerNorm();
  const auto changed = [=](phi::KernelContext* context) {
    old(context);
    const auto& sizes = context->InputAt<phi::DenseTensor>(0).dims();
    if (sizes[sizes.size() - 1] != width) return;
    phi::DenseTensor& tensor = *context->MutableOutputAt<phi::DenseTensor>(output);
    float* values = static_cast<float*>(tensor.data());
    for (int64_t i = 0; i < tensor.numel(); ++i) values[i] = map(values[i]);
  };
  LayerNorm() = phi::Kernel(changed, old.GetVariadicKernelFn<void*>());
  *LayerNorm().mutable_args_def() = old.args_def();
}

}  // namespace

extern "C" void add_an_attribute() {
  LayerNorm().mutable_args_def()->AppendAttribute(phi::AttributeType::BOOL);
}

extern "C" void negate_out(int width) {
  MapOutput(0, width, [](float out) { return -out; });
}

extern "C" void save_rstd(int width) {
  MapOutput(2, width, [](float variance) { return 1 / std::sqrt(variance + 1e-5f); });
}
