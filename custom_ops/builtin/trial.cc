// Runs a hook's samples through our kernel and through the original, on one device.
//
// A trial looks for a kernel that means something else, such as one whose arguments have changed
// places. It does not judge rounding, so its tolerances are wide.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "binding/errors.h"
#include "binding/tensors.h"
#include "builtin/hook.h"
#include "common/convert.h"
#include "op/checks.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext::builtin {
namespace {

// Each output starts as these bytes, which are NaN in every float dtype.
constexpr char kUnwritten = '\xFF';

phi::DenseTensor* DenseOf(const paddle::Tensor& tensor) {
  return static_cast<phi::DenseTensor*>(tensor.impl().get());
}

phi::Attribute AttributeOf(Kind kind, const AttrValue& value) {
  if (kind == Kind::kFloat) return static_cast<float>(std::get<double>(value));
  if (kind == Kind::kDataType) return ToPaddle(DtypeNamed(std::get<std::string>(value)));
  return std::visit([](const auto& each) { return phi::Attribute(each); }, value);
}

// Calls `kernel` as an executor would.
HostTensors Run(const Hook& hook, const Sample& sample, const phi::DeviceContext& context,
                PaddleDevice& device, const std::function<void(phi::KernelContext&)>& kernel) {
  phi::KernelContext call(const_cast<phi::DeviceContext*>(&context));
  std::map<std::string, paddle::Tensor> inputs, outputs;
  for (size_t i = 0; i < hook.spec.kinds.size(); ++i) {
    const Kind kind = hook.spec.kinds[i];
    const std::string& name = hook.spec.kernel.arguments[i];
    if (kind == Kind::kMaybeIn && !sample.tensors.count(name)) {
      call.EmplaceBackInput(nullptr);
    } else if (kind == Kind::kIn || kind == Kind::kMaybeIn) {
      const HostTensor& host = sample.tensors.at(name);
      inputs[name] = device.NewTensor(host.shape, ToPaddle(host.dtype));
      device.Upload(inputs[name].data(), host.bytes.data(), host.bytes.size());
      call.EmplaceBackInput(DenseOf(inputs[name]));
    } else if (kind == Kind::kOut) {
      const HostTensor& host = sample.tensors.at(name);
      outputs[name] = device.NewTensor(host.shape, ToPaddle(host.dtype));
      device.Fill(outputs[name].data(), kUnwritten, host.bytes.size());
      call.EmplaceBackOutput(DenseOf(outputs[name]));
    } else {
      call.EmplaceBackAttr(AttributeOf(kind, sample.attrs.at(name)));
    }
  }
  kernel(call);
  HostTensors results;
  for (const auto& [name, tensor] : outputs) {
    HostTensor& host = results[name] = {tensor.shape(), FromPaddle(tensor.dtype())};
    host.bytes.resize(tensor.numel() * SizeOf(host.dtype));
    device.Download(host.bytes.data(), tensor.data(), host.bytes.size());
  }
  return results;
}

// A stub throws the first error. Paddle's CUTLASS GEMMs throw the second on a GPU that their
// dispatch does not list, such as sm_103 and sm_120.
bool MeansNoKernel(const std::exception& error) {
  using namespace common::enforce;
  using namespace phi::enforce;
  const auto* enforced = dynamic_cast<const EnforceNotMet*>(&error);
  return (enforced && enforced->code() == decltype(enforced->code())::UNIMPLEMENTED) ||
         std::strstr(error.what(), "Arch unsupported");
}

// Gives nothing if the original has no kernel for this device, or leaves its outputs as they were.
std::optional<HostTensors> RunOriginal(const Hook& hook, const Sample& sample,
                                       const phi::DeviceContext& context, PaddleDevice& device) {
  try {
    const HostTensors results =
        Run(hook, sample, context, device, [&](auto& call) { (*hook.original)(&call); });
    for (const auto& [name, tensor] : results) {
      if (tensor.bytes.find_first_not_of(kUnwritten) != std::string::npos) return results;
    }
  } catch (const std::exception& error) {
    if (!MeansNoKernel(error)) throw;
  }
  return std::nullopt;
}

std::vector<double> Widened(HostTensor tensor) {
  const int64_t count = tensor.bytes.size() / SizeOf(tensor.dtype);
  std::vector<double> values(count);
  RunOnCpu(Convert{
      1, {tensor.bytes.data(), tensor.dtype, count}, {values.data(), Dtype::kFloat64, count}});
  return values;
}

// As a share of the output's largest element. float32's allows for TF32.
double ToleranceOf(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 1e-5 : dtype == Dtype::kBFloat16 ? 4e-2 : 1e-2;
}

// The name of the first of our results that differs from its counterpart, or nothing.
std::optional<std::string> FirstDifference(const HostTensors& ours, const HostTensors& others,
                                           double tolerance) {
  for (const auto& [name, result] : ours) {
    const HostTensor& other = others.at(name);
    if (result.dtype != other.dtype || result.bytes.size() != other.bytes.size()) return name;
    const std::vector<double> values = Widened(result), expected = Widened(other);
    double largest = 0;
    for (const double value : expected) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < values.size(); ++i) {
      if (!(std::abs(values[i] - expected[i]) / largest <= tolerance)) return name;
    }
  }
  return std::nullopt;
}

Verdict Try(Hook& hook, const phi::DeviceContext& context, PaddleDevice& device) {
  const double tolerance = ToleranceOf(hook.dtype);
  for (const Sample& sample : hook.samples) {
    std::optional<HostTensors> theirs;
    if (hook.original_works) theirs = RunOriginal(hook, sample, context, device);
    if (!theirs) hook.original_works = false;
    if (!theirs && !hook.is_tested) {
      return {false, "Paddle's kernel does not run, and this release of Paddle is untested"};
    }
    const HostTensors ours = Run(hook, sample, context, device, [&](auto& call) {
      RunOurs(hook, ArgumentsOf(hook, call), device);
    });
    if (const auto name = FirstDifference(ours, theirs ? *theirs : sample.tensors, tolerance)) {
      return {false, "our " + *name + " differs from " + (theirs ? "Paddle's" : "float64")};
    }
  }
  return {true, hook.original_works ? "it agrees with Paddle's kernel"
                                    : "Paddle has no working kernel, and ours agrees with float64"};
}

}  // namespace

// A trial waits for the device, which the capture of a CUDA graph forbids.
const Verdict& VerdictOn(Hook& hook, const phi::DeviceContext& context) {
  static const Verdict kNotYet{false, "its first call on a GPU must not be inside a CUDA graph"};
  const std::lock_guard lock(trial_mutex);
  const int index = hook.on_gpu ? context.GetPlace().GetDeviceId() : 0;
  if (!hook.verdicts.count(index)) {
    try {
      OnDevice(context, [&](PaddleDevice& device) {
        if (!device.IsCapturing()) hook.verdicts.emplace(index, Try(hook, context, device));
      });
    } catch (const std::exception& error) {
      hook.verdicts[index] = {false, std::string("the comparison could not run: ") + error.what()};
    }
  }
  return hook.verdicts.count(index) ? hook.verdicts[index] : kNotYet;
}

bool Passes(const Probe& probe, const Hook& hook, const phi::DeviceContext& context,
            PaddleDevice& device) {
  const int index = hook.on_gpu ? context.GetPlace().GetDeviceId() : -1;
  const std::tuple key{std::string_view(probe.kernel), index, hook.dtype, probe.key};
  static std::map<std::remove_const_t<decltype(key)>, bool> answers;
  const std::lock_guard lock(trial_mutex);
  if (const auto found = answers.find(key); found != answers.end()) return found->second;
  if (device.IsCapturing()) return false;
  bool& passes = answers[key] = false;
  Hook* probed = FindHook(probe.kernel, hook.on_gpu, hook.dtype);
  if (!probed || !VerdictOn(*probed, context).taken || !probed->original_works) return false;
  try {
    const auto outputs = RunOriginal(*probed, probe.make_sample(), context, device);
    return passes = outputs && probe.passes(*outputs);
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace paddle_ext::builtin
