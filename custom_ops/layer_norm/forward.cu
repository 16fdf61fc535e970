// out = (x - mean) * rstd * scale + bias, over the rows of a row-major x.
//
// A team of threads takes one row, and its lane l takes the 16-byte vectors l, l + size, and so
// on. The variance comes from deviations, so it does not cancel. With a first estimate m,
//   mean = m + mean(x - m)        variance = mean((x - m)^2) - mean(x - m)^2.
// The fast kernel keeps the row in registers; the generic one reads it for each of the three steps.
#include "layer_norm/team.cuh"
#include "layer_norm/window.cuh"

namespace paddle_ext::layer_norm {
namespace {

// One thread's view of its team's row. P is the type of the parameters, and Index of a column.
template <typename T, typename P, bool kRagged, typename Index>
class Row {
 public:
  using A = Acc<T>;
  static constexpr int N = kVectorSize<T>;
  using Values = Vector<T, N>;
  using View = Window<T, kRagged, Index>;

  DEVICE Row(const LayerNorm& norm, const Teams& teams)
      : norm_(norm),
        team_(teams),
        width_(team_.id() < norm.rows ? norm.width : 0),
        start_(team_.id() * width_),
        first_(team_.lane() * N - ShiftOfRow<T, kRagged>(team_.id(), width_)) {}

  DEVICE View window(Index vector) const {
    return View::At(first_ + vector * team_.size() * N, width_);
  }

  DEVICE Values Load(const void* tensor, const View& view) const {
    return view.empty() ? Values{} : view.Load(static_cast<const T*>(tensor) + start_);
  }

  DEVICE Values AddResidual(const Values& x, const Values& residual, const View& view) const {
    const Values sum = Values::From([&](int i) { return x[i] + residual[i]; });
    if (!view.empty()) view.Store(sum, static_cast<T*>(norm_.sum) + start_);
    return sum;
  }

  // `for_each(body)` calls body(values, window) for each of this thread's non-empty windows.
  template <typename ForEach>
  DEVICE void Normalize(ForEach for_each) {
    team_.Connect();
    const A share = A{1} / static_cast<Index>(norm_.width);
    A estimate = 0;
    if (norm_.mean) {
      Pair<A> halves{};
      for_each([&](const Values& x, const View&) {
#pragma unroll
        for (int i = 0; i < N; i += 2) halves = {halves.first + x[i], halves.second + x[i + 1]};
      });
      halves = team_.Sum(halves);
      estimate = (halves.first + halves.second) * share;
    }

    Pair<A> moments{};
    for_each([&](const Values& x, const View& view) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A deviation = view.holds(i) ? x[i] - estimate : 0;
        moments = {moments.first + deviation, moments.second + deviation * deviation};
      }
    });
    moments = team_.Sum(moments);
    const A correction = norm_.mean ? moments.first * share : 0;
    const A spread = moments.second * share - correction * correction;
    const A variance = spread < 0 ? 0 : spread;  // Unlike max(), this keeps a NaN.
    const A rstd = rsqrt(variance + static_cast<A>(norm_.epsilon)), shift = -correction * rstd;
    if (team_.lane() == 0 && width_ > 0) {
      if (norm_.mean) static_cast<A*>(norm_.mean)[team_.id()] = estimate + correction;
      static_cast<A*>(norm_.variance)[team_.id()] = norm_.variance_is_rstd ? rstd : variance;
    }

    for_each([&](const Values& x, const View& view) {
      const auto scale = Parameter(norm_.scale, view, 1), bias = Parameter(norm_.bias, view, 0);
      const Values out = Values::From(
          [&](int i) { return ((x[i] - estimate) * rstd + shift) * scale[i] + bias[i]; });
      view.Store(out, static_cast<T*>(norm_.out) + start_);
    });
  }

 private:
  static DEVICE Vector<P, N> Parameter(const void* parameter, const View& view, A absent) {
    return parameter ? view.LoadParameter(static_cast<const P*>(parameter))
                     : Vector<P, N>::From([&](int) { return absent; });
  }

  const LayerNorm& norm_;
  Team<A> team_;
  Index width_;  // Zero for a team past the last row.
  int64_t start_;
  int first_;
};

template <typename T, typename P, bool kRagged>
__global__ void __launch_bounds__(kMaxTeamLanes, 2)
    FastForward(const __grid_constant__ LayerNorm norm, Teams teams) {
  constexpr int V = kForwardVectors;
  Row<T, P, kRagged, int> row(norm, teams);
  Vector<T, kVectorSize<T>> x[V], residual[V];
#pragma unroll
  for (int v = 0; v < V; ++v) x[v] = row.Load(norm.x, row.window(v));
  if (norm.residual) {
#pragma unroll
    for (int v = 0; v < V; ++v) residual[v] = row.Load(norm.residual, row.window(v));
#pragma unroll
    for (int v = 0; v < V; ++v) x[v] = row.AddResidual(x[v], residual[v], row.window(v));
  }
  row.Normalize([&](auto body) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (!row.window(v).empty()) body(x[v], row.window(v));
    }
  });
}

template <typename T, typename P, bool kRagged>
__global__ void __launch_bounds__(kMaxTeamLanes)
    GenericForward(const __grid_constant__ LayerNorm norm, Teams teams) {
  constexpr int V = kForwardVectors;
  Row<T, P, kRagged, int64_t> row(norm, teams);
  for (int64_t v = 0; norm.residual && !row.window(v).empty(); ++v) {
    const auto view = row.window(v);
    row.AddResidual(row.Load(norm.x, view), row.Load(norm.residual, view), view);
  }
  row.Normalize([&](auto body) {
    for (int64_t first = 0; !row.window(first).empty(); first += V) {
      Vector<T, kVectorSize<T>> x[V];
#pragma unroll
      for (int v = 0; v < V; ++v)
        x[v] = row.Load(norm.residual ? norm.sum : norm.x, row.window(first + v));
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (!row.window(first + v).empty()) body(x[v], row.window(first + v));
      }
    }
  });
}

Status LaunchForward(const LayerNorm& norm, const Teams& teams, bool fast, const Queue& queue) {
  const auto launch = [&](auto type, auto parameter) {
    using T = decltype(type);
    using P = decltype(parameter);
    return DispatchRagged<T>(norm.width, [&](auto ragged) {
      return LaunchKernel(fast ? FastForward<T, P, ragged()> : GenericForward<T, P, ragged()>,
                          GridOf(teams, CeilDiv(norm.rows, teams.teams)), queue, norm, teams);
    });
  };
  return DispatchFloat(norm.dtype, [&](auto type) {
    return norm.param_dtype == norm.dtype ? launch(type, type)
                                          : launch(type, Acc<decltype(type)>{});
  });
}

}  // namespace

Status LaunchFast(const LayerNorm& norm, const Queue& queue) {
  return LaunchForward(norm, PlanFast(norm, queue.gpu), true, queue);
}

Status LaunchGeneric(const LayerNorm& norm, const Queue& queue) {
  return LaunchForward(norm, PlanGenericRows(norm, queue.gpu), false, queue);
}

}  // namespace paddle_ext::layer_norm
