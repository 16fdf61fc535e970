// Runs a job of common/elementwise.h in an op.
#pragma once

#include "common/elementwise.h"
#include "op/op.h"

namespace paddle_ext {

template <typename Job>
void RunElementwise(const Call& call, const Job& job) {
  if (job.count() > 0) call.Execute(Elementwise<Job>{job});
}

}  // namespace paddle_ext
