// Layer norm on the CPU. Threads share out the rows. The parameter gradients are summed in splits
// of rows that depend on the shape alone, so the thread count changes no bit.
#include <cmath>
#include <vector>

#include "common/numbers.h"
#include "common/parallel.h"
#include "layer_norm/layer_norm.h"

namespace paddle_ext::layer_norm {
namespace {

template <typename T>
T* RowOf(const void* tensor, const NormProblem& norm, int64_t row) {
  return tensor ? static_cast<T*>(const_cast<void*>(tensor)) + row * norm.width : nullptr;
}

template <typename A>
std::vector<A> Parameter(const NormProblem& norm, const void* parameter, A absent) {
  std::vector<A> values(norm.width, absent);
  for (int64_t i = 0; parameter && i < norm.width; ++i) {
    values[i] = LoadAs<A>(norm.param_dtype, parameter, i);
  }
  return values;
}

// The mean of term(0), ..., term(count - 1): short runs in SIMD lanes, and the runs in fp64.
template <typename Term>
auto Mean(int64_t count, Term term) {
  using A = decltype(term(0));
  constexpr int64_t kRun = 512;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t last = Min(first + kRun, count);
    A run = 0;
#pragma omp simd reduction(+ : run)
    for (int64_t i = first; i < last; ++i) run += term(i);
    total += run;
  }
  return static_cast<A>(total / count);
}

template <typename T>
void Forward(const LayerNorm& norm) {
  using A = Acc<T>;
  const int64_t width = norm.width;
  const std::vector<A> scale = Parameter<A>(norm, norm.scale, 1);
  const std::vector<A> bias = Parameter<A>(norm, norm.bias, 0);
  ParallelForEach(norm.rows, width, [&](int64_t row) {
    const T* x = RowOf<T>(norm.x, norm, row);
    if (const T* residual = RowOf<T>(norm.residual, norm, row)) {
      T* sum = RowOf<T>(norm.sum, norm, row);
      for (int64_t i = 0; i < width; ++i) sum[i] = Narrow<T>(Widen(x[i]) + Widen(residual[i]));
      x = sum;
    }
    A estimate = 0, correction = 0;
    if (norm.mean) {
      estimate = Mean(width, [&](int64_t i) { return Widen(x[i]); });
      correction = Mean(width, [&](int64_t i) { return Widen(x[i]) - estimate; });
      static_cast<A*>(norm.mean)[row] = estimate + correction;
    }
    const auto deviation = [=](int64_t i) { return Widen(x[i]) - estimate - correction; };
    const A variance = Mean(width, [&](int64_t i) { return deviation(i) * deviation(i); });
    const A rstd = 1 / std::sqrt(variance + norm.epsilon);
    static_cast<A*>(norm.variance)[row] = norm.variance_is_rstd ? rstd : variance;

    T* out = RowOf<T>(norm.out, norm, row);
    for (int64_t i = 0; i < width; ++i)
      out[i] = Narrow<T>(deviation(i) * rstd * scale[i] + bias[i]);
  });
}

// `sums` is the split's [2, width] of scale and bias sums, or null.
template <typename T>
void GradRow(const LayerNormGrad& norm, const Acc<T>* scale, int64_t row, Acc<T>* sums) {
  using A = Acc<T>;
  const int64_t width = norm.width;
  const T *x = RowOf<T>(norm.x, norm, row), *dy = RowOf<T>(norm.out_grad, norm, row);
  const A mean = norm.mean ? static_cast<const A*>(norm.mean)[row] : 0;
  const A variance = static_cast<const A*>(norm.variance)[row];
  const A rstd = norm.variance_is_rstd ? variance : 1 / std::sqrt(variance + norm.epsilon);
  const auto normalized = [=](int64_t i) { return (Widen(x[i]) - mean) * rstd; };
  const auto g = [=](int64_t i) { return Widen(dy[i]) * scale[i]; };

  if (sums) {
    for (int64_t i = 0; i < width; ++i) sums[i] += Widen(dy[i]) * normalized(i);
    for (int64_t i = 0; i < width; ++i) sums[width + i] += Widen(dy[i]);
  }
  if (!norm.wants_x()) return;

  const A offset = norm.mean ? Mean(width, g) : 0;
  const A slope = Mean(width, [&](int64_t i) { return g(i) * normalized(i); });
  const auto gradient = [=](int64_t i) { return (g(i) - offset - normalized(i) * slope) * rstd; };
  T* x_grad = RowOf<T>(norm.x_grad ? norm.x_grad : norm.residual_grad, norm, row);
  if (const T* extra = RowOf<T>(norm.sum_grad, norm, row)) {
    for (int64_t i = 0; i < width; ++i) x_grad[i] = Narrow<T>(gradient(i) + Widen(extra[i]));
  } else {
    for (int64_t i = 0; i < width; ++i) x_grad[i] = Narrow<T>(gradient(i));
  }
  if (norm.x_grad && norm.residual_grad) {
    memcpy(RowOf<T>(norm.residual_grad, norm, row), x_grad, width * sizeof(T));
  }
}

template <typename T>
void Grad(const LayerNormGrad& norm) {
  using A = Acc<T>;
  const int64_t splits = Clamp(norm.rows / 32, 1, 64), width = norm.width;
  const std::vector<A> scale = Parameter<A>(norm, norm.scale, 1);
  std::vector<A> sums(norm.wants_params() ? splits * 2 * width : 0);
  ParallelForEach(splits, norm.rows / splits * width, [&](int64_t split) {
    for (int64_t row = norm.rows * split / splits; row < norm.rows * (split + 1) / splits; ++row) {
      GradRow<T>(norm, scale.data(), row, sums.empty() ? nullptr : &sums[split * 2 * width]);
    }
  });
  if (sums.empty()) return;

  for (int64_t split = 1; split < splits; ++split) {
    for (int64_t i = 0; i < 2 * width; ++i) sums[i] += sums[split * 2 * width + i];
  }
  for (int64_t i = 0; i < width; ++i) {
    if (norm.scale_grad) StoreAs(norm.param_dtype, norm.scale_grad, i, sums[i]);
    if (norm.bias_grad) StoreAs(norm.param_dtype, norm.bias_grad, i, sums[width + i]);
  }
}

}  // namespace

void RunOnCpu(const LayerNorm& norm) {
  DispatchFloat(norm.dtype, [&](auto type) { Forward<decltype(type)>(norm); });
}

void RunOnCpu(const LayerNormGrad& norm) {
  DispatchFloat(norm.dtype, [&](auto type) { Grad<decltype(type)>(norm); });
}

}  // namespace paddle_ext::layer_norm
