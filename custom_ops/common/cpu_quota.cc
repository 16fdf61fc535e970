// https://docs.kernel.org/admin-guide/cgroup-v2.html#cpu-interface-files
// https://docs.kernel.org/scheduler/sched-bwc.html
#include "common/cpu_quota.h"

#include <fstream>
#include <sstream>

#include "common/base.h"

namespace paddle_ext {
namespace {

enum class Version { kV1, kV2 };

bool ListsCpu(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

// The process's cgroup. Each line is "id:controllers:path", and version 2 lists no controllers.
std::string CgroupPath(const std::string& root, Version version) {
  std::ifstream file(root + "/proc/self/cgroup");
  std::string id, controllers, path;
  while (getline(file, id, ':') && getline(file, controllers, ':') && getline(file, path)) {
    if (version == Version::kV2 ? controllers.empty() : ListsCpu(controllers)) return path;
  }
  return "";
}

struct Mount {
  Version version;
  std::string cgroup, folder;  // The cgroup at the top of the mount, and where that is.
};

// A line of mountinfo is "id parent device cgroup folder ... - type source options".
std::optional<Mount> ParseCpuMount(const std::string& line) {
  std::istringstream words(line);
  std::string word, cgroup, folder, type, options;
  words >> word >> word >> word >> cgroup >> folder;
  while (words >> word && word != "-") continue;
  words >> type >> word >> options;
  if (type == "cgroup2") return Mount{Version::kV2, cgroup, folder};
  if (type == "cgroup" && ListsCpu(options)) return Mount{Version::kV1, cgroup, folder};
  return std::nullopt;
}

// Without a limit, the quota reads "max" or -1.
std::optional<int> QuotaOf(const std::string& folder, Version version) {
  int64_t quota_us = 0, period_us = 0;
  if (version == Version::kV2) {
    std::ifstream(folder + "/cpu.max") >> quota_us >> period_us;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota_us;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period_us;
  }
  if (quota_us <= 0 || period_us <= 0) return std::nullopt;
  return Min((quota_us - 1) / period_us + 1, INT32_MAX);
}

// `path` as seen from `top`: such as "/a/b", or empty if it is not below `top`.
std::string PathBelow(const std::string& top, const std::string& path) {
  const std::string prefix = top == "/" ? top : top + "/";
  return path.rfind(prefix, 0) == 0 ? path.substr(prefix.size() - 1) : "";
}

}  // namespace

std::optional<int> CpuQuota(const std::string& root) {
  std::optional<int> least;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; getline(mounts, line);) {
    const std::optional<Mount> mount = ParseCpuMount(line);
    if (!mount) continue;
    std::string path = PathBelow(mount->cgroup, CgroupPath(root, mount->version));
    for (;; path.resize(path.rfind('/'))) {
      const std::optional<int> quota = QuotaOf(root + mount->folder + path, mount->version);
      if (quota && (!least || *quota < *least)) least = quota;
      if (path.empty()) break;
    }
  }
  return least;
}

}  // namespace paddle_ext
