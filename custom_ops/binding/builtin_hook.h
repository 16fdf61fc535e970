// A hook is our entry in Paddle's kernel table, for one kernel, device type and dtype. It serves a
// call, or passes it to the original kernel that it replaced.
//
//   builtin_table.cc   checks signatures, and puts the hooks in the table
//   builtin_hook.cc    decides who runs a call, and runs ours
//   builtin_trial.cc   compares ours with the original, before a hook serves on a device
#pragma once

#include <atomic>
#include <mutex>

#include "binding/builtin_table.h"
#include "binding/device.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace paddle_ext::builtin {

struct Verdict {
  bool taken;
  std::string reason;
};

struct Hook {
  const Offered& offered;
  const Dtype dtype;
  const bool on_gpu;
  const bool is_tested;  // Whether this release of Paddle is among the kernel's `tested_on`.
  const std::vector<Sample> samples;
  const std::optional<phi::Kernel> original;
  // False if the original is absent, is a stub, or has no code for this GPU.
  std::atomic<bool> original_works;
  Op op;                            // The kernel's arguments, and the steps of its op.
  std::map<int, Verdict> verdicts;  // By the device's index, and under `trial_mutex`.
  std::atomic<int64_t> calls{0};

  const std::string& name() const { return offered.kernel.name; }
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

// For a call of layer_norm or its gradient: whether Paddle's forward saves the variance, as ours
// does. For some widths and dtypes it saves 1 / sqrt(variance + epsilon) instead.
bool PaddleSavesVariance(const Hook& hook, const Call& call, const phi::DeviceContext& context,
                         PaddleDevice& device);

}  // namespace paddle_ext::builtin
