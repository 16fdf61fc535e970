#include "common/gpu.h"

namespace paddle_ext {

std::vector<std::string>& KernelName::All() {
  static std::vector<std::string> names;
  return names;
}

}  // namespace paddle_ext
