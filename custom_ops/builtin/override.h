// How a family overrides the kernel of one of Paddle's built-in ops, which `paddle_ext.enable()`
// then takes over. The rest of the mechanism is in hook.h.
//
// Paddle's eager mode calls a kernel through a bare function pointer, which it casts to the
// kernel's signature. So each entry that we put in Paddle's table needs a function of its own, with
// exactly that signature. `RegisterOverride` makes one for each device type and float dtype.
#pragma once

#include <map>
#include <optional>
#include <utility>

#include "op/op.h"

namespace paddle {
template <typename T>
class optional;
}

namespace phi {
class DenseTensor;
class DeviceContext;
enum class DataType;
}  // namespace phi

namespace paddle_ext::builtin {

// With bool, int, float, double and phi::DataType, these are the types of a kernel's arguments.
using In = const phi::DenseTensor&;
using MaybeIn = const paddle::optional<phi::DenseTensor>&;
using Text = const std::string&;
using Sizes = const Shape&;
using Out = phi::DenseTensor*;

using Names = std::vector<std::string>;

struct HostTensor {
  Shape shape;
  Dtype dtype;
  std::string bytes;
};

using HostTensors = std::map<std::string, HostTensor>;

// A small call, by argument name. An input that is not listed is absent. In a trial, the outputs
// hold the float64 reference's results, rounded.
struct Sample {
  HostTensors tensors;
  std::map<std::string, AttrValue> attrs;
};

// A test of one of Paddle's kernels, for an op whose meaning there depends on its arguments. It
// runs once for each device, dtype and key, and we serve a call only if the test passes.
struct Probe {
  const char* kernel;
  std::vector<int64_t> key;
  std::function<Sample()> make_sample;
  bool (*passes)(const HostTensors& outputs);
};

// One signature of a built-in kernel. Paddle's releases may have several under one name.
struct Kernel {
  std::string name;
  std::string op;   // The op of ours whose steps run.
  Names arguments;  // That op's names for the kernel's arguments, in Paddle's order.
  std::vector<Dtype> dtypes;
  Names tested_on;       // The releases of Paddle on which our tests have called this signature.
  void (*adapt)(Call&);  // Turns Paddle's arguments into the op's. It may refuse them.
  Names shape_only;      // The inputs whose data Paddle may have freed.
  const char* reserving_flag = "";  // A flag with which a user asks for Paddle's own kernel.
  std::optional<Probe> (*probe_for)(const Call&) = nullptr;
  void (*run)(const Call&) = nullptr;  // If set, it runs in place of the op's last step.
};

// The value of Paddle's own switch for its GEMMs.
bool AllowsTf32();

// What follows is the machinery of `RegisterOverride`.

enum class Kind { kIn, kMaybeIn, kBool, kInt, kFloat, kDouble, kText, kSizes, kDataType, kOut };

template <typename T, typename... Others, typename Wanted>
constexpr int IndexOf(void (*tag)(Wanted)) {
  if constexpr (std::is_same_v<T, Wanted>) {
    return 0;
  } else {
    return 1 + IndexOf<Others...>(tag);
  }
}

template <typename T>
constexpr Kind kKindOf = static_cast<Kind>(
    IndexOf<In, MaybeIn, bool, int, float, double, Text, Sizes, phi::DataType, Out>(
        static_cast<void (*)(T)>(nullptr)));

// The arguments of one call. An absent input and an unwanted output are null.
struct Arguments {
  const phi::DeviceContext& context;
  std::vector<const phi::DenseTensor*> inputs;
  std::vector<AttrValue> attrs;
  std::vector<phi::DenseTensor*> outputs;

  explicit Arguments(const phi::DeviceContext& context) : context(context) {
    inputs.reserve(6), attrs.reserve(3), outputs.reserve(3);
  }

  void Add(In tensor) { inputs.push_back(&tensor); }
  void Add(MaybeIn tensor);
  void Add(Out tensor) { outputs.push_back(tensor); }
  void Add(float value) { attrs.emplace_back(double{value}); }
  void Add(phi::DataType value) { attrs.emplace_back(static_cast<int>(value)); }
  template <typename T>
  void Add(const T& value) {
    attrs.emplace_back(value);
  }
};

struct Hook;

// Returns false if the original kernel is to run instead.
bool Serve(Hook& hook, const Arguments& arguments);
void* OriginalFunction(const Hook& hook);

struct Slot {
  Hook** hook;  // The variable from which the function reads its hook.
  void* function;
};

template <const Kernel& kKernel, size_t kIndex, typename... Args>
Slot MakeSlot() {
  using Function = void (*)(const phi::DeviceContext&, Args...);
  static Hook* hook;
  const Function function = [](const phi::DeviceContext& context, Args... args) {
    Arguments arguments{context};
    (arguments.Add(args), ...);
    if (Serve(*hook, arguments)) return;
    reinterpret_cast<Function>(OriginalFunction(*hook))(context, args...);
  };
  return {&hook, reinterpret_cast<void*>(function)};
}

struct Override {
  const Kernel& kernel;
  std::vector<Kind> kinds;
  std::vector<Slot> unused_slots;
};

std::vector<Override>& AllOverrides();

template <const Kernel& kKernel, typename... Args, size_t... kIndex>
void RegisterWithSlots(std::index_sequence<kIndex...>) {
  AllOverrides().push_back(
      {kKernel, {kKindOf<Args>...}, {MakeSlot<kKernel, kIndex, Args...>()...}});
}

// `Args` are the types of the kernel's arguments after the device context. Returns true, so that it
// can initialize a static.
template <const Kernel& kKernel, typename... Args>
bool RegisterOverride() {
  RegisterWithSlots<kKernel, Args...>(std::make_index_sequence<2 * 4>());
  return true;
}

}  // namespace paddle_ext::builtin
