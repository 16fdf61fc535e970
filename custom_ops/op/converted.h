// An op's tensors in the dtype and the padded width that its kernels take.
#pragma once

#include "common/convert.h"
#include "op/op.h"

namespace paddle_ext {

// The data of `arg` with this dtype and last size: its own, or else a padded and cast copy.
inline const void* ReadAs(const Call& call, const Arg& arg, Dtype dtype, int64_t width) {
  if (!arg || (arg.dtype == dtype && arg.shape.back() == width)) return arg.data;
  void* copy = call.Scratch(arg.rows() * width, dtype);
  call.Execute(Convert{arg.rows(), {arg.data, arg.dtype, arg.shape.back()}, {copy, dtype, width}});
  return copy;
}

// The reverse of ReadAs. Write an output's values to Staged(...), and then call Unstage.
inline void* Staged(const Call& call, const Arg& arg, Dtype dtype, int64_t width) {
  if (arg.dtype == dtype && arg.shape.back() == width) return arg.data;
  return call.Scratch(arg.rows() * width, dtype);
}

inline void Unstage(const Call& call, const Arg& arg, void* staged, Dtype dtype, int64_t width) {
  if ((arg.dtype == dtype && arg.shape.back() == width) || arg.numel() == 0) return;
  call.Execute(
      Convert{arg.rows(), {staged, dtype, width}, {arg.data, arg.dtype, arg.shape.back()}});
}

// Both, for an output that `compute(data)` writes.
template <typename Compute>
void WriteAs(const Call& call, const Arg& arg, Dtype dtype, int64_t width, Compute compute) {
  if (!arg || arg.numel() == 0) return;
  void* staged = Staged(call, arg, dtype, width);
  compute(staged);
  Unstage(call, arg, staged, dtype, width);
}

}  // namespace paddle_ext
