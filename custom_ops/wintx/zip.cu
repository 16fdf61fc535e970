// winx_zip on the GPU: a kernel for each pass of zip.h, with a thread for each group or column.
#include "common/launch.cuh"
#include "wintx/zip.h"

namespace paddle_ext::wintx {

Status Launch(const WinxZip& zip, const Queue& queue) {
  return Zip(zip, queue.workspace, [&](int64_t count, int64_t, const auto& pass) {
    return LaunchForEach(count, queue, pass);
  });
}

}  // namespace paddle_ext::wintx
