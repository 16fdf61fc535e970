#include "builtin/hook.h"

#include <algorithm>

#include "binding/cuda_device.h"
#include "binding/errors.h"
#include "binding/tensors.h"
#include "common/testing.h"
#include "op/checks.h"
#include "op/launch.h"
#include "paddle/phi/core/dense_tensor.h"
#if __has_include("paddle/phi/core/flags.h")
#include "paddle/phi/core/flags.h"
#else
#include "paddle/common/flags.h"
#endif

// phi::AllowTF32Cublas(), which the flag cublas_allow_tf32 supersedes.
[[gnu::weak]] bool PaddleAllowsTf32() asm("_ZN3phi15AllowTF32CublasEv");

namespace paddle_ext::builtin {
namespace {

std::atomic<bool> is_enabled{false};

bool IsGradient(const Hook& hook) { return hook.name().find("_grad") != std::string::npos; }

void Describe(const Hook& hook, const phi::DenseTensor& tensor, Arg& arg) {
  arg.shape.assign(tensor.dims().Get(), tensor.dims().Get() + Max(tensor.dims().size(), 0));
  arg.dtype = FromPaddle(tensor.dtype());
  arg.data = EmptyData();
  const Names& shape_only = hook.spec.kernel.shape_only;
  if (arg.numel() == 0 || std::count(shape_only.begin(), shape_only.end(), arg.name)) return;
  if (!tensor.initialized()) Refuse(arg.name, " has no memory; it must be an initialized tensor");
  if (!tensor.meta().is_contiguous() || tensor.layout() == phi::DataLayout::ONEDNN) {
    Refuse(arg.name, " is strided, or in oneDNN's layout; it must be dense and row-major");
  }
  arg.off_device = hook.on_gpu && tensor.place().GetType() != phi::AllocationType::GPU;
  arg.data = const_cast<void*>(tensor.data());
}

// The call has only the outputs that are wanted.
Call CallOf(const Hook& hook, const Arguments& arguments, PaddleDevice& device) {
  const Op& op = hook.op;
  Call call = op.BlankCall();
  call.device = &device;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    call.inputs[i].present = arguments.inputs[i] != nullptr;
    if (call.inputs[i]) Describe(hook, *arguments.inputs[i], call.inputs[i]);
  }
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    call.attrs.emplace_back(op.attrs[i].name, arguments.attrs[i]);
  }
  for (size_t i = op.outputs.size(); i-- > 0;) {
    if (arguments.outputs[i]) continue;
    if (!IsGradient(hook)) Refuse(op.outputs[i], " is missing; a forward needs all its outputs");
    call.outputs.erase(call.outputs.begin() + i);
  }
  return call;
}

// Paddle has inferred the output's dtype and shape, and they stand. Only an output that the kernel
// itself pads takes its shape from ours.
void* Allocate(const Arg& arg, phi::DenseTensor& tensor, const phi::DeviceContext& context) {
  if (tensor.dtype() != ToPaddle(arg.dtype) && tensor.dtype() != phi::DataType::UNDEFINED) {
    Refuse("these inputs make ", arg.name, " ", FromPaddle(tensor.dtype()), " in Paddle and ",
           arg.dtype, " in paddle_ext; their dtypes must agree");
  }
  if (tensor.numel() != arg.numel()) tensor.Resize(common::make_ddim(arg.shape));
  void* data = context.Alloc(&tensor, ToPaddle(arg.dtype));
  return arg.numel() == 0 ? EmptyData() : data;
}

void Launch(const Hook& hook, Call& call, const Arguments& arguments) {
  std::vector<phi::DenseTensor*> wanted = arguments.outputs;
  wanted.erase(std::remove(wanted.begin(), wanted.end(), nullptr), wanted.end());
  if (wanted.empty()) return;
  hook.spec.kernel.adapt(call);
  CheckAndLaunch(hook.op, call, [&](size_t i) {
    void* data = Allocate(call.outputs[i], *wanted[i], arguments.context);
    if (testing::poison) call.device->Fill(data, 0xFF, call.outputs[i].bytes());
    return data;
  });
}

// Whether the user has asked for particular kernels of Paddle's.
bool IsReserved(const Hook& hook) {
  static const bool* as_pytorch = FindFlag("use_accuracy_compatible_kernel");
  const auto is_set = [](const bool* flag) { return flag && *flag; };
  return hook.original_works && (is_set(as_pytorch) || is_set(hook.reserving_flag));
}

bool TryToServe(Hook& hook, const Arguments& arguments) {
  if (IsReserved(hook)) return false;
  const Verdict& verdict = VerdictOn(hook, arguments.context);
  if (!verdict.taken && !hook.original_works) Refuse("paddle_ext cannot run it: ", verdict.reason);
  if (!verdict.taken) return false;
  bool is_ours = true;
  OnDevice(arguments.context, [&](PaddleDevice& device) {
    Call call = CallOf(hook, arguments, device);
    if (const auto probe_for = hook.spec.kernel.probe_for; probe_for && hook.original_works) {
      const std::optional<Probe> probe = probe_for(call);
      is_ours = !probe || Passes(*probe, hook, arguments.context, device);
    }
    if (is_ours) Launch(hook, call, arguments);
  });
  hook.calls += is_ours;
  return is_ours;
}

}  // namespace

void Arguments::Add(MaybeIn tensor) { inputs.push_back(tensor.get_ptr()); }

const bool* FindFlag(const char* name) {
  const auto& flags = phi::GetExportedFlagInfoMap();
  const auto found = flags.find(name);
  return found == flags.end() ? nullptr : static_cast<const bool*>(found->second.value_ptr);
}

bool AllowsTf32() {
  static const bool* flag = FindFlag("cublas_allow_tf32");
  return flag ? *flag : PaddleAllowsTf32 && PaddleAllowsTf32();
}

void SetEnabled(bool enabled) { is_enabled = enabled; }

void* OriginalFunction(const Hook& hook) { return hook.original->GetVariadicKernelFn<void*>(); }

// `OptionalInputAt` would copy a DenseTensor, whose size depends on how Paddle was built.
Arguments ArgumentsOf(const Hook& hook, phi::KernelContext& context) {
  Arguments arguments{context.GetDeviceContext<phi::DeviceContext>()};
  for (const Kind kind : hook.spec.kinds) {
    const size_t attr = arguments.attrs.size();
    if (kind == Kind::kIn || kind == Kind::kMaybeIn) {
      const int first = context.InputRangeAt(arguments.inputs.size()).first;
      arguments.inputs.push_back(context.InputsBetween<phi::DenseTensor>(first, first + 1)[0]);
    }
    if (kind == Kind::kBool) arguments.Add(context.AttrAt<bool>(attr));
    if (kind == Kind::kInt) arguments.Add(context.AttrAt<int>(attr));
    if (kind == Kind::kFloat) arguments.Add(context.AttrAt<float>(attr));
    if (kind == Kind::kDouble) arguments.Add(context.AttrAt<double>(attr));
    if (kind == Kind::kText) arguments.Add(context.AttrAt<std::string>(attr));
    if (kind == Kind::kSizes) arguments.Add(context.AttrAt<Shape>(attr));
    if (kind == Kind::kDataType) arguments.Add(context.AttrAt<phi::DataType>(attr));
    if (kind == Kind::kOut) {
      const int first = context.OutputRangeAt(arguments.outputs.size()).first;
      arguments.Add(context.MutableOutputAt<phi::DenseTensor>(first));
    }
  }
  return arguments;
}

void OnDevice(const phi::DeviceContext& context, const std::function<void(PaddleDevice&)>& body) {
  const phi::Place& place = context.GetPlace();
  if (place.GetType() != phi::AllocationType::GPU) {
    CpuDevice cpu;
    return body(cpu);
  }
  const GpuGuard guard(place.GetDeviceId());
  body(*OpenCudaDevice(place.GetDeviceId(), StreamOf(context)));
}

void RunOurs(const Hook& hook, const Arguments& arguments, PaddleDevice& device) {
  Call call = CallOf(hook, arguments, device);
  Launch(hook, call, arguments);
}

bool Serve(Hook& hook, const Arguments& arguments) {
  // A gradient that only we have stays on, for a backward pass that is still to come.
  const bool is_on = is_enabled || (!hook.original_works && IsGradient(hook));
  if (!is_on && hook.original) return false;
  return WithPaddleErrors(hook.op, [&] {
    if (!is_on) {
      Refuse("Paddle has no ", hook.on_gpu ? "GPU" : "CPU", " kernel for ", hook.dtype,
             ", and paddle_ext is disabled; call paddle_ext.enable() first");
    }
    try {
      return TryToServe(hook, arguments);
    } catch (const std::invalid_argument&) {
      if (!hook.original_works) throw;
      return false;
    }
  });
}

}  // namespace paddle_ext::builtin
