// What Python sees of the built-in kernels: putting ours in Paddle's table, and switching them.
#pragma once

#include "builtin/override.h"

namespace paddle_ext::builtin {

struct Installation {
  std::string paddle_version;
  bool with_gpu;
  bool paddle_has_gpu_code;
  std::function<std::vector<Sample>(const Kernel&, Dtype, bool is_tested)> make_samples;
};

// Call this once, while no other thread runs an op: Paddle's table has no lock. Executors copy its
// entries, so ours are never taken out again, and `SetEnabled` switches them instead.
void Install(const Installation& installation);
void SetEnabled(bool enabled);

// What became of one kernel, for one device and dtype.
struct Outcome {
  std::string kernel, device;
  Dtype dtype;
  std::optional<bool> taken;  // Open until a GPU first calls the kernel.
  std::string reason;
};

std::vector<Outcome> Outcomes();

// The calls that we have served, by the kernel's name.
std::map<std::string, int64_t> CallCounts();

}  // namespace paddle_ext::builtin
