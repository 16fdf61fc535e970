// Copies a matrix into another float dtype and another width: the padding and casts of a layer.
#pragma once

#include "common/gpu.h"

namespace paddle_ext {

// to[r, c] = from[r, c] where `from` has that column, and zero beyond it.
struct Convert {
  struct Matrix {
    void* data;
    Dtype dtype;
    int64_t width;
  };

  int64_t rows;
  Matrix from, to;
};

inline const KernelName kConvertKernel{"convert"};

inline Choice Choose(const Convert&, const Gpu&) { return {kConvertKernel}; }

void RunOnCpu(const Convert& job);
Status Launch(const Convert& job, const Queue& queue);

}  // namespace paddle_ext
