// Changes Paddle's fp32 CPU layer norm, as a release that we have never run might.
#include <cmath>
#include <stdexcept>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

phi::Kernel& LayerNorm() {
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32);
  return phi::KernelFactory::Instance().kernels()["layer_norm"][key];
}

// Only the entry that executors call is changed.
void Replace(const phi::KernelFn& function) {
  const phi::Kernel old = LayerNorm();
  LayerNorm() = phi::Kernel(function, old.GetVariadicKernelFn<void*>());
  *LayerNorm().mutable_args_def() = old.args_def();
}

// For rows of this width, maps each element of an output after the kernel has run.
void MapOutput(int output, int width, float (*map)(float)) {
  const phi::Kernel old = LayerNorm();
  Replace([=](phi::KernelContext* context) {
    old(context);
    const auto& sizes = context->InputAt<phi::DenseTensor>(0).dims();
    if (sizes[sizes.size() - 1] != width) return;
    phi::DenseTensor& tensor = *context->MutableOutputAt<phi::DenseTensor>(output);
    float* values = static_cast<float*>(tensor.data());
    for (int64_t i = 0; i < tensor.numel(); ++i) values[i] = map(values[i]);
  });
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

// As Paddle's weight-only kernel does on sm_103 and sm_120.
extern "C" void refuse_the_arch() {
  Replace([](phi::KernelContext*) {
    throw std::runtime_error("[GEMM Dispatch] Arch unsupported for CUTLASS mixed type GEMM");
  });
}
