// A hook is our entry in Paddle's kernel table, for one kernel, device type and dtype. It serves a
// call, or passes it to the original kernel that it replaced.
//
//   table.cc   checks signatures, and puts the hooks in the table
//   hook.cc    decides who runs a call, and runs ours
//   trial.cc   compares ours with the original, before a hook serves on a device
#pragma once

#include <atomic>
#include <mutex>

#include "binding/device.h"
#include "builtin/table.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace paddle_ext::builtin {

// The value of a flag, named without its FLAGS_ prefix; or null if this Paddle lacks it.
const bool* FindFlag(const char* name);

struct Verdict {
  bool taken;
  std::string reason;
};

struct Hook {
  const Override& spec;
  const Dtype dtype;
  const bool on_gpu;
  const bool is_tested;  // Whether this release of Paddle is among the kernel's `tested_on`.
  const std::vector<Sample> samples;
  const std::optional<phi::Kernel> original;
  // False if the original is absent, is a stub, or does not support this GPU.
  std::atomic<bool> original_works;
  Op op;                            // The kernel's arguments, and the steps of its op.
  std::map<int, Verdict> verdicts;  // By the device's index, and under `trial_mutex`.
  std::atomic<int64_t> calls{0};
  const bool* const reserving_flag = FindFlag(spec.kernel.reserving_flag);

  const std::string& name() const { return spec.kernel.name; }
};

inline std::recursive_mutex trial_mutex;

Hook* FindHook(const std::string& name, bool on_gpu, Dtype dtype);

// The arguments as executors pass them.
Arguments ArgumentsOf(const Hook& hook, phi::KernelContext& context);

// Calls `body` with the device of `context`, on its stream.
void OnDevice(const phi::DeviceContext& context, const std::function<void(PaddleDevice&)>& body);

// Runs our kernel, whatever the switches and verdicts say.
void RunOurs(const Hook& hook, const Arguments& arguments, PaddleDevice& device);

// Holds the trial on the first call for a device.
const Verdict& VerdictOn(Hook& hook, const phi::DeviceContext& context);

// Runs the probe on the first call with its key.
bool Passes(const Probe& probe, const Hook& hook, const phi::DeviceContext& context,
            PaddleDevice& device);

}  // namespace paddle_ext::builtin
