// out = (x - mean) * rstd * scale + bias, over the rows of a row-major x.
//
// A team takes one row, and lane l of it takes accesses l, l + size, l + 2 size, ... of N elements.
// The variance comes from deviations, so it does not cancel: about a first estimate m of the mean,
//   mean = m + mean(x - m)        variance = mean((x - m)^2) - mean(x - m)^2.
// The fast kernel keeps the row in registers; the generic one reads it for each of the three steps.
#include "layer_norm/team.cuh"

namespace paddle_ext {
namespace {

template <typename T, int N>
class Row {
 public:
  using A = Acc<T>;
  using Values = Vector<T, N>;

  DEVICE Row(const LayerNorm& norm, int64_t row)
      : norm_(norm), row_(row), start_(row * norm.width), share_(A{1} / norm.width) {}

  DEVICE Values Load(const void* tensor, int64_t column) const {
    return Values::Load(static_cast<const T*>(tensor) + start_ + column);
  }

  DEVICE Values AddResidual(const Values& x, const Values& residual, int64_t column) const {
    const Values sum = Values::From([&](int i) { return x[i] + residual[i]; });
    sum.Store(static_cast<T*>(norm_.sum) + start_ + column);
    return sum;
  }

  // `for_each(body)` calls body(values, column) for each of this thread's accesses.
  template <typename ForEach>
  DEVICE void Normalize(Team<A>& team, ForEach for_each) const {
    A estimate = 0;
    if (norm_.mean) {
      for_each([&](const Values& x, int64_t) {
        A part = x[0];
#pragma unroll
        for (int i = 1; i < N; ++i) part += x[i];
        estimate += part;
      });
      estimate = team.Sum({estimate, 0}).first * share_;
    }

    Pair<A> moments{};
    for_each([&](const Values& x, int64_t) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A deviation = x[i] - estimate;
        moments = {moments.first + deviation, moments.second + deviation * deviation};
      }
    });
    moments = team.Sum(moments);
    const A correction = norm_.mean ? moments.first * share_ : 0;
    const A spread = moments.second * share_ - correction * correction;
    const A variance = spread < 0 ? 0 : spread;  // Unlike max(), this keeps a NaN.
    const A rstd = rsqrt(variance + static_cast<A>(norm_.epsilon)), shift = -correction * rstd;
    if (team.lane() == 0 && row_ < norm_.rows) {
      if (norm_.mean) static_cast<A*>(norm_.mean)[row_] = estimate + correction;
      static_cast<A*>(norm_.variance)[row_] = variance;
    }

    for_each([&](const Values& x, int64_t column) {
      const auto scale = LoadParameter<T, N>(norm_, norm_.scale, column, 1);
      const auto bias = LoadParameter<T, N>(norm_, norm_.bias, column, 0);
      Values::From([&](int i) {
        return ((x[i] - estimate) * rstd + shift) * scale[i] + bias[i];
      }).Store(static_cast<T*>(norm_.out) + start_ + column);
    });
  }

 private:
  const LayerNorm& norm_;
  int64_t row_, start_;
  A share_;
};

template <typename T, int N, int kAccesses>
__global__ void __launch_bounds__(kMaxTeamLanes, sizeof(T) == 8 ? 1 : 2)
    FastForward(const __grid_constant__ LayerNorm norm, Teams teams) {
  Team<Acc<T>> team(teams);
  const Row<T, N> row(norm, team.id());
  const int width = team.id() < norm.rows ? norm.width : 0;
  const auto for_each_access = [&](auto body) {
#pragma unroll
    for (int access = 0; access < kAccesses; ++access) {
      const int column = (access * team.size() + team.lane()) * N;
      if (column < width) body(access, column);
    }
  };

  Vector<T, N> x[kAccesses], residual[kAccesses];
  for_each_access([&](int access, int column) { x[access] = row.Load(norm.x, column); });
  if (norm.residual) {
    for_each_access(
        [&](int access, int column) { residual[access] = row.Load(norm.residual, column); });
    for_each_access([&](int access, int column) {
      x[access] = row.AddResidual(x[access], residual[access], column);
    });
  }
  team.Connect();
  row.Normalize(team, [&](auto body) {
    for_each_access([&](int access, int column) { body(x[access], column); });
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(kMaxTeamLanes)
    GenericForward(const __grid_constant__ LayerNorm norm, Teams teams) {
  Team<Acc<T>> team(teams);
  const Row<T, N> row(norm, team.id());
  const int64_t first = team.lane() * N, step = team.size() * N;
  team.Connect();
  for (int64_t column = first; norm.residual && column < norm.width; column += step) {
    row.AddResidual(row.Load(norm.x, column), row.Load(norm.residual, column), column);
  }
  row.Normalize(team, [&](auto body) {
    constexpr int kInFlight = 4;
    for (int64_t column = first; column < norm.width; column += kInFlight * step) {
      Vector<T, N> x[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t at = column + i * step;
        if (at < norm.width) x[i] = row.Load(norm.residual ? norm.sum : norm.x, at);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (column + i * step < norm.width) body(x[i], column + i * step);
      }
    }
  });
}

}  // namespace

Status LaunchFast(const LayerNorm& norm, const Queue& queue) {
  const FastForwardPlan plan = PlanFast(norm, queue.gpu);
  return DispatchFloat(norm.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = plan.accesses == 2   ? FastForward<T, kVectorSize<T>, 2>
                        : plan.accesses == 4 ? FastForward<T, kVectorSize<T>, 4>
                                             : FastForward<T, 1, 16>;
    return LaunchKernel(kernel, GridOf(plan, CeilDiv(norm.rows, plan.teams)), queue, norm, plan);
  });
}

Status LaunchGeneric(const LayerNorm& norm, const Queue& queue) {
  const Teams teams = PlanGenericRows(norm, queue.gpu);
  return DispatchFloat(norm.dtype, [&](auto type) {
    using T = decltype(type);
    return DispatchVectorSize<T>(norm.width, [&](auto size) {
      return LaunchKernel(GenericForward<T, size()>, GridOf(teams, norm.rows), queue, norm, teams);
    });
  });
}

}  // namespace paddle_ext
