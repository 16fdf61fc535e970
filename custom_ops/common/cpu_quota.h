// The CPU time that Linux's control groups allow this process, as a container's limit sets it.
#pragma once

#include <optional>
#include <string>

namespace paddle_ext {

// The least quota of the process's cgroup and of its ancestors, in cores and rounded up; or none.
// Tests give a `root` of their own, under which /proc and /sys are read.
std::optional<int> CpuQuota(const std::string& root = "");

}  // namespace paddle_ext
