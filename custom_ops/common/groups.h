// The rows of an activation, as a mixture of experts shares them out.
#pragma once

#include "common/base.h"

namespace paddle_ext {

// Which tokens belong to which matrix of a stack. `counts` is in the device's memory, and is null
// where all tokens meet one matrix.
struct TokenGroups {
  const int64_t* counts = nullptr;
  int64_t groups = 1, tokens = 0;
  // With a capacity, group g has counts[g] tokens from g * capacity on. With 0, its tokens end at
  // counts[g], and start where those of the group before end.
  int64_t capacity = 0;

  HOST_DEVICE explicit operator bool() const { return counts; }
  HOST_DEVICE int64_t First(int64_t g) const {
    return capacity ? g * capacity : g ? counts[g - 1] : 0;
  }
  HOST_DEVICE int64_t Size(int64_t g) const { return capacity ? counts[g] : counts[g] - First(g); }
  HOST_DEVICE bool IsValid(int64_t g) const {
    return counts[g] >= (capacity ? 0 : First(g)) && counts[g] <= (capacity ? capacity : tokens);
  }
  HOST_DEVICE bool IsOwned(int64_t token) const {
    return capacity ? token % capacity < counts[token / capacity] : token < counts[groups - 1];
  }
};

// Cuts groups without a capacity into bands of at most `rows` rows, a multiple of 16. The bands'
// numbers have gaps, so that those of a group follow from its own place, with no list or scan.
struct Bands {
  TokenGroups groups;
  unsigned rows;

  struct Band {
    unsigned group, first, end;  // A number in a gap has no rows.
  };

  int64_t count() const { return groups.groups + groups.tokens / rows; }
  HOST_DEVICE unsigned FirstOf(unsigned g) const { return g + unsigned(groups.First(g)) / rows; }
  HOST_DEVICE unsigned CountOf(unsigned g) const {
    return (unsigned(groups.Size(g)) + rows - 1) / rows;
  }

#ifdef __CUDACC__
  // Every lane of a warp calls this with one index. A group's bands are about equally long.
  DEVICE Band At(unsigned index) const {
    unsigned g = 0;
#pragma unroll 4
    for (unsigned next = threadIdx.x % 32 + 1; next < groups.groups; next += 32) {
      g += FirstOf(next) <= index;
    }
    g = __reduce_add_sync(~0u, g);
    const unsigned start = groups.First(g), size = groups.Size(g), count = max(CountOf(g), 1);
    const unsigned each = ((size + count - 1) / count + 15) / 16 * 16;
    const unsigned before = min((index - FirstOf(g)) * each, size);
    return {g, start + before, start + min(before + each, size)};
  }
#endif
};

}  // namespace paddle_ext
