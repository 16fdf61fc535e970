// winx_zip on the CPU: threads share out each pass of zip.h.
#include <vector>

#include "common/parallel.h"
#include "wintx/zip.h"

namespace paddle_ext::wintx {

void RunOnCpu(const WinxZip& zip) {
  std::vector<double> workspace(Choose(zip, {}).workspace_bytes / sizeof(double));
  (void)Zip(zip, workspace.data(), [](int64_t count, int64_t cost, const auto& pass) {
    ParallelForEach(count, cost, pass);
    return Status{};
  });
}

}  // namespace paddle_ext::wintx
