#include "common/testing.h"

namespace paddle_ext::testing {

std::atomic<int> arch_limit{0}, sm_limit{0}, shared_limit{0};
std::atomic<bool> poison{false};
std::atomic<bool> poison_gemms{false};

}  // namespace paddle_ext::testing
