// out = (x - mean) * rstd * scale + bias, over the rows of a row-major x.
//
// A team of threads takes one row, and its lane l takes the 16-byte vectors l, l + size, and so
// on. Where the width is not whole vectors (kRagged), a row also has a few elements before its
// first aligned vector and after its last, and the first lanes take one of each:
//
//     | h0 h1 h2 | vector 0 | vector 1 | ... | t0 t1 |
//
// A very narrow ragged row is all ends, and is read as vectors of one element instead.
//
// The variance comes from deviations, so it does not cancel. With a first estimate m,
//   mean = m + mean(x - m)        variance = mean((x - m)^2) - mean(x - m)^2.
// The fast kernel keeps the row in registers; the generic one reads it for each of the three steps.
#include "layer_norm/team.cuh"

namespace paddle_ext::layer_norm {
namespace {

// N elements of a row, from `column` on, unless they do not exist.
template <int N, typename Index>
struct Piece {
  static constexpr int kSize = N;
  Index column;
  bool exists;
};

// A parameter does not shift with a ragged row, so its elements may have any address.
template <int N, typename P>
DEVICE Vector<P, N> LoadUnaligned(const P* from) {
  if constexpr (Vector<P, N>::kPaired) {
    const bool is_odd = reinterpret_cast<uintptr_t>(from) % 4 != 0;
    const auto* words = reinterpret_cast<const uint32_t*>(from - is_odd);
    Vector<P, N> vector;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const uint32_t next = i + 1 < N / 2 ? words[i + 1] : from[N - 1].bits;
      vector.words[i] = __funnelshift_r(words[i], next, 16 * is_odd);
    }
    return vector;
  } else {
    return Vector<P, N>::From([&](int i) { return from[i]; });
  }
}

// One thread's view of its team's row. P is the type of the parameters, and Index of a column.
template <typename T, typename P, int N, bool kRagged, typename Index>
class Row {
 public:
  using A = Acc<T>;

  DEVICE Row(const LayerNorm& norm, const Teams& teams)
      : norm_(norm),
        team_(teams),
        width_(team_.id() < norm.rows ? norm.width : 0),
        start_(team_.id() * width_),
        head_(kRagged ? Min(-start_ & (N - 1), width_) : 0) {}

  DEVICE Piece<N, Index> vector(Index v) const {
    const Index column = head_ + (v * team_.size() + team_.lane()) * N;
    return {column, column + N <= width_};
  }

  // This lane's element of the head (0) or of the tail (1).
  DEVICE Piece<1, Index> edge(int side) const {
    const Index column = side * (width_ - ((width_ - head_) & (N - 1))) + team_.lane();
    return {column, kRagged && column < (side ? width_ : head_)};
  }

  template <int kSize>
  DEVICE Vector<T, kSize> Load(const void* tensor, const Piece<kSize, Index>& piece) const {
    const T* from = static_cast<const T*>(tensor) + start_ + piece.column;
    return piece.exists ? Vector<T, kSize>::Load(from) : Vector<T, kSize>{};
  }

  template <typename Values, typename AnyPiece>
  DEVICE Values AddResidual(const Values& x, const Values& residual, const AnyPiece& piece) const {
    const Values sum = Values::From([&](int i) { return x[i] + residual[i]; });
    if (piece.exists) sum.Store(static_cast<T*>(norm_.sum) + start_ + piece.column);
    return sum;
  }

  // `for_each(body)` calls body(values, piece) for each of this thread's pieces that exists.
  template <typename ForEach>
  DEVICE void Normalize(ForEach for_each) {
    team_.Connect();
    const A share = A{1} / static_cast<Index>(norm_.width);
    A estimate = 0;
    if (norm_.mean) {
      Pair<A> halves{};
      for_each([&](const auto& x, auto piece) {
#pragma unroll
        for (int i = 0; i < piece.kSize; ++i) (i % 2 ? halves.second : halves.first) += x[i];
      });
      halves = team_.Sum(halves);
      estimate = (halves.first + halves.second) * share;
    }

    Pair<A> moments{};
    for_each([&](const auto& x, auto piece) {
#pragma unroll
      for (int i = 0; i < piece.kSize; ++i) {
        const A deviation = x[i] - estimate;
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

    for_each([&](const auto& x, auto piece) {
      const auto scale = Parameter(norm_.scale, piece, 1), bias = Parameter(norm_.bias, piece, 0);
      const auto out = Vector<T, decltype(piece)::kSize>::From(
          [&](int i) { return ((x[i] - estimate) * rstd + shift) * scale[i] + bias[i]; });
      out.Store(static_cast<T*>(norm_.out) + start_ + piece.column);
    });
  }

 private:
  template <int kSize>
  static DEVICE Vector<P, kSize> Parameter(const void* parameter, const Piece<kSize, Index>& piece,
                                           A absent) {
    if (!parameter) return Vector<P, kSize>::From([&](int) { return absent; });
    const P* from = static_cast<const P*>(parameter) + piece.column;
    return kRagged ? LoadUnaligned<kSize>(from) : Vector<P, kSize>::Load(from);
  }

  const LayerNorm& norm_;
  Team<A> team_;
  Index width_;  // Zero for a team past the last row.
  int64_t start_;
  int head_;
};

// A thread's share of a row, in registers.
template <typename T, int N>
struct Share {
  Vector<T, N> vectors[kForwardVectors];
  Vector<T, 1> edges[2];
};

template <typename T, typename P, bool kRagged, int N = kVectorSize<T>>
__global__ void __launch_bounds__(kMaxTeamLanes, 2)
    FastForward(const __grid_constant__ LayerNorm norm, Teams teams) {
  Row<T, P, N, kRagged, int> row(norm, teams);
  Share<T, N> x, residual;
  const auto for_each = [&](auto body) {
#pragma unroll
    for (int v = 0; v < kForwardVectors; ++v)
      body(x.vectors[v], residual.vectors[v], row.vector(v));
#pragma unroll
    for (int side = 0; side < 2; ++side) body(x.edges[side], residual.edges[side], row.edge(side));
  };
  for_each([&](auto& values, auto&, auto piece) { values = row.Load(norm.x, piece); });
  if (norm.residual) {
    for_each([&](auto&, auto& added, auto piece) { added = row.Load(norm.residual, piece); });
    for_each([&](auto& values, auto& added, auto piece) {
      values = row.AddResidual(values, added, piece);
    });
  }
  row.Normalize([&](auto body) {
    for_each([&](auto& values, auto&, auto piece) {
      if (piece.exists) body(values, piece);
    });
  });
}

template <typename T, typename P, bool kRagged>
__global__ void __launch_bounds__(kMaxTeamLanes)
    GenericForward(const __grid_constant__ LayerNorm norm, Teams teams) {
  constexpr int V = kForwardVectors;
  Row<T, P, kVectorSize<T>, kRagged, int64_t> row(norm, teams);
  const auto for_each = [&](const void* tensor, auto body) {
    for (int64_t first = 0; row.vector(first).exists; first += V) {
      Vector<T, kVectorSize<T>> x[V];
#pragma unroll
      for (int v = 0; v < V; ++v) x[v] = row.Load(tensor, row.vector(first + v));
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (row.vector(first + v).exists) body(x[v], row.vector(first + v));
      }
    }
    for (int side = 0; side < 2; ++side) {
      if (row.edge(side).exists) body(row.Load(tensor, row.edge(side)), row.edge(side));
    }
  };
  if (norm.residual) {
    for_each(norm.x, [&](const auto& x, auto piece) {
      row.AddResidual(x, row.Load(norm.residual, piece), piece);
    });
  }
  row.Normalize([&](auto body) { for_each(norm.residual ? norm.sum : norm.x, body); });
}

Status LaunchForward(const LayerNorm& norm, const Teams& teams, bool fast, const Queue& queue) {
  const auto launch = [&](auto type, auto parameter) {
    using T = decltype(type);
    using P = decltype(parameter);
    const auto kernel = fast && IsReadByElement(norm) ? FastForward<T, P, false, 1>
                        : norm.width % kVectorSize<T> != 0
                            ? fast ? FastForward<T, P, true> : GenericForward<T, P, true>
                        : fast ? FastForward<T, P, false>
                               : GenericForward<T, P, false>;
    return LaunchKernel(kernel, GridOf(teams, CeilDiv(norm.rows, teams.teams)), queue, norm, teams);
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
