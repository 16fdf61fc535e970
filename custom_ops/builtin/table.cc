// Puts hooks in `phi::KernelFactory`'s table, where Paddle's signature is one that we know.
#include <algorithm>

#include "binding/tensors.h"
#include "builtin/hook.h"
#include "op/registry.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext::builtin {
namespace {

// Never destroyed, because an executor may outlive our static objects.
std::vector<Hook*>& Hooks() {
  static auto& hooks = *new std::vector<Hook*>;
  return hooks;
}

// The kernels that got no hook.
std::vector<Outcome> passed_over;

phi::KernelKey KeyOf(bool on_gpu, Dtype dtype) {
  return {on_gpu ? phi::Backend::GPU : phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT,
          ToPaddle(dtype)};
}

std::optional<phi::Kernel> FindOriginal(const std::string& name, const phi::KernelKey& key) {
  const auto& table = phi::KernelFactory::Instance().kernels();
  const auto kernels = table.find(name);
  if (kernels == table.end()) return std::nullopt;
  const auto found = kernels->second.find(key);
  return found == kernels->second.end() ? std::nullopt : std::optional(found->second);
}

// What Paddle's own registration would declare. A later output may be wider than the key's dtype.
phi::KernelArgsDef Declare(const Override& spec, const phi::KernelKey& key) {
  using Type = phi::AttributeType;
  static const std::map<Kind, Type> kAttributes = {
      {Kind::kBool, Type::BOOL},         {Kind::kInt, Type::INT32},   {Kind::kFloat, Type::FLOAT32},
      {Kind::kDouble, Type::FLOAT64},    {Kind::kText, Type::STRING}, {Kind::kSizes, Type::INT64S},
      {Kind::kDataType, Type::DATA_TYPE}};
  constexpr auto kLayout = phi::DataLayout::NCHW;
  phi::KernelArgsDef declared;
  for (const Kind kind : spec.kinds) {
    if (kind == Kind::kIn || kind == Kind::kMaybeIn) {
      declared.AppendInput(key.backend(), kLayout, key.dtype(),
                           kind == Kind::kIn ? typeid(In) : typeid(MaybeIn));
    } else if (kind == Kind::kOut) {
      const auto dtype = declared.output_defs().empty() ? key.dtype() : phi::DataType::UNDEFINED;
      declared.AppendOutput(key.backend(), kLayout, dtype, typeid(Out));
    } else {
      declared.AppendAttribute(kAttributes.at(kind));
    }
  }
  return declared;
}

// Nothing else checks the type of a kernel's function: with a wrong one, eager mode reads garbage.
bool HasSignature(const phi::Kernel& original, const Override& spec) {
  const phi::KernelArgsDef &theirs = original.args_def(), declared = Declare(spec, {});
  const auto same = [](const auto& a, const auto& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                      [](const auto& x, const auto& y) { return x.type_index == y.type_index; });
  };
  return original.GetVariadicKernelFn<void*>() &&
         same(theirs.input_defs(), declared.input_defs()) &&
         same(theirs.attribute_defs(), declared.attribute_defs()) &&
         same(theirs.output_defs(), declared.output_defs());
}

bool IsTested(const Kernel& kernel, const Installation& installation) {
  return std::count(kernel.tested_on.begin(), kernel.tested_on.end(), installation.paddle_version);
}

// All of Paddle's kernels of this name, on either device, must have the signature. Where it has
// none, only the release tells us how the op calls its kernel.
bool Fits(const Override& spec, const Installation& installation, bool& any_original) {
  for (const bool on_gpu : {false, true}) {
    for (const Dtype dtype : spec.kernel.dtypes) {
      const auto original = FindOriginal(spec.kernel.name, KeyOf(on_gpu, dtype));
      any_original |= original.has_value();
      if (original && !HasSignature(*original, spec)) return false;
    }
  }
  return any_original || IsTested(spec.kernel, installation);
}

Op OpOf(const Override& spec) {
  const Op& own = *FindOp(spec.kernel.op);
  Op op{spec.kernel.name, {}, {}, {}, own.steps, own.vocabulary};
  if (spec.kernel.run) op.steps.run = spec.kernel.run;
  for (size_t i = 0; i < spec.kinds.size(); ++i) {
    const Kind kind = spec.kinds[i];
    const std::string& name = spec.kernel.arguments.at(i);
    if (kind == Kind::kIn || kind == Kind::kMaybeIn) {
      op.inputs.push_back({name, kind == Kind::kMaybeIn});
    } else if (kind == Kind::kOut) {
      op.outputs.push_back(name);
    } else {
      op.attrs.push_back({name});
    }
  }
  return op;
}

void PutInTable(Hook& hook, const Slot& slot) {
  *slot.hook = &hook;
  const auto for_executors = [&hook](phi::KernelContext* context) {
    if (!Serve(hook, ArgumentsOf(hook, *context))) (*hook.original)(context);
  };
  const phi::KernelKey key = KeyOf(hook.on_gpu, hook.dtype);
  phi::Kernel entry(for_executors, slot.function);
  *entry.mutable_args_def() = hook.original ? hook.original->args_def() : Declare(hook.spec, key);
  if (hook.original) entry.get_kerneltype_forvar_fn_ = hook.original->get_kerneltype_forvar_fn_;
  phi::KernelFactory::Instance().kernels()[hook.name()][key] = entry;
}

// The CPU's trial is held at once. A GPU's waits for its first call, as we must not choose a GPU.
void AddHook(Override& spec, bool on_gpu, Dtype dtype, const Installation& installation) {
  const Kernel& kernel = spec.kernel;
  if (FindHook(kernel.name, on_gpu, dtype)) return;
  const auto original = FindOriginal(kernel.name, KeyOf(on_gpu, dtype));
  const bool is_tested = IsTested(kernel, installation);
  const bool works = original && (!on_gpu || installation.paddle_has_gpu_code);
  if (!works && !is_tested) {
    return passed_over.push_back(
        {kernel.name, on_gpu ? "gpu" : "cpu", dtype, false,
         "Paddle has no kernel to compare with, and its release is untested"});
  }
  Hook& hook = *Hooks().emplace_back(new Hook{spec, dtype, on_gpu, is_tested,
                                              installation.make_samples(kernel, dtype, is_tested),
                                              original, works, OpOf(spec)});
  if (!on_gpu) {
    const auto* context = paddle::experimental::DeviceContextPool::Instance().Get(phi::CPUPlace());
    if (!VerdictOn(hook, *context).taken) return;
  }
  PutInTable(hook, spec.unused_slots.back());
  spec.unused_slots.pop_back();
}

void InstallKernel(const std::string& name, const Installation& installation) {
  Override *named = nullptr, *fitting = nullptr;
  bool any_original = false;
  for (Override& spec : AllOverrides()) {
    if (spec.kernel.name != name) continue;
    named = &spec;
    if (Fits(spec, installation, any_original)) fitting = &spec;
  }
  const char* reason = any_original ? "its signature in this Paddle is not one that we know"
                                    : "this Paddle has no such kernel, and no tested place for one";
  for (const bool on_gpu : {false, true}) {
    if (on_gpu && !installation.with_gpu) continue;
    for (const Dtype dtype : named->kernel.dtypes) {
      fitting ? AddHook(*fitting, on_gpu, dtype, installation)
              : passed_over.push_back({name, on_gpu ? "gpu" : "cpu", dtype, false, reason});
    }
  }
}

}  // namespace

std::vector<Override>& AllOverrides() {
  static auto& overrides = *new std::vector<Override>;
  return overrides;
}

Hook* FindHook(const std::string& name, bool on_gpu, Dtype dtype) {
  for (Hook* hook : Hooks()) {
    if (hook->name() == name && hook->on_gpu == on_gpu && hook->dtype == dtype) return hook;
  }
  return nullptr;
}

// After an interruption, a second call goes on where the first one stopped.
void Install(const Installation& installation) {
  passed_over.clear();
  for (const auto& [name, calls] : CallCounts()) InstallKernel(name, installation);
}

std::vector<Outcome> Outcomes() {
  const std::lock_guard lock(trial_mutex);
  std::vector<Outcome> outcomes = passed_over;
  for (const Hook* hook : Hooks()) {
    if (hook->verdicts.empty()) {
      outcomes.push_back({hook->name(), "gpu", hook->dtype, std::nullopt,
                          "it is compared at its first call on each GPU"});
    }
    for (const auto& [index, verdict] : hook->verdicts) {
      const std::string device = hook->on_gpu ? "gpu:" + std::to_string(index) : "cpu";
      outcomes.push_back({hook->name(), device, hook->dtype, verdict.taken, verdict.reason});
    }
  }
  return outcomes;
}

std::map<std::string, int64_t> CallCounts() {
  std::map<std::string, int64_t> counts;
  for (const Override& spec : AllOverrides()) counts[spec.kernel.name] = 0;
  for (const Hook* hook : Hooks()) counts[hook->name()] += hook->calls;
  return counts;
}

}  // namespace paddle_ext::builtin
