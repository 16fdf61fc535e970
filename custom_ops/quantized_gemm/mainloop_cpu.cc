// The quantized GEMM on the CPU. Threads share out the columns of the result. Each dequantizes
// panels of the weight that fit its cache into fp32, multiplies them with BLAS, and applies the
// epilogue. For few tokens, a format may instead multiply as it dequantizes.
#include <vector>

#include "common/parallel.h"
#include "quantized_gemm/kernel.h"

namespace paddle_ext::quantized_gemm {
namespace {

// Writes `count` columns of results from `first` on. `sums` is [kSums, m, count].
template <typename T, typename Epilogue>
void StoreResults(const Problem& problem, int64_t matrix, const Epilogue& epilogue,
                  const float* sums, int64_t first, int64_t count) {
  std::vector<decltype(epilogue.template At<T>(0, 0, 0))> columns;
  columns.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    columns.push_back(epilogue.template At<T>(matrix, first + i, problem.width));
  }
  for (int64_t row = 0; row < problem.m; ++row) {
    T* out = static_cast<T*>(problem.out) + row * (problem.width / Epilogue::kSums) + first;
    for (int64_t i = 0; i < count; ++i) {
      float own[Epilogue::kSums];
      for (int s = 0; s < Epilogue::kSums; ++s) own[s] = sums[(s * problem.m + row) * count + i];
      T result = Narrow<T>(columns[i](own));
      if constexpr (kHasUpdate<Epilogue>) {
        if (epilogue.onto_out) {
          result = Narrow<T>(epilogue.Onto(problem.backward, Widen(out[i]), Widen(result)));
        }
      }
      out[i] = result;
    }
  }
}

template <typename T>
std::vector<float> Widened(const void* values, int64_t count) {
  std::vector<float> wide(count);
  ParallelForEach(count, 1, [&](int64_t i) { wide[i] = Widen(static_cast<const T*>(values)[i]); });
  return wide;
}

// With more tokens than this, BLAS is faster than a format's dot products.
constexpr int kMostDotTokens = 32;
// Up to this many, a linear layer's forward skips the rounding of its weights. The experts' never
// does.
constexpr int kMostUnroundedTokens = 16;
static_assert(kMostDotTokens < 64, "a panel for dot products has at most 64 channels");

template <typename T, typename Epilogue>
void Multiply(const Problem& problem, const CpuMatrix& matrix, const Epilogue& epilogue) {
  const int64_t m = problem.m, depth = problem.depth, columns = problem.width / Epilogue::kSums;
  const int64_t step = m < 64 ? kChunk : 4 * kChunk;
  const bool dots = matrix.dot && !problem.backward && m <= kMostDotTokens;
  LowRank update{};
  if constexpr (kHasUpdate<Epilogue>) update = epilogue.update;
  if (update.rank > 0) {
    update.left = Advance(update.left, matrix.first_token * update.rank, problem.dtype);
    update.right = Advance(update.right, matrix.index * columns * update.rank, problem.dtype);
  }
  const std::vector<float> in = Widened<T>(problem.in, m * depth),
                           left = Widened<T>(update.left, m * update.rank),
                           right = Widened<T>(update.right, columns * update.rank);

  ParallelFor(CeilDiv(columns, kChunk), kChunk * depth, [&](int64_t begin, int64_t end) {
    std::vector<float> buffer(dots ? 0 : step * depth), sums(Epilogue::kSums * m * step);
    const int64_t last = Min(end * kChunk, columns);
    for (int64_t first = begin * kChunk; first < last; first += step) {
      const int64_t count = Min(step, last - first);
      for (int section = 0; section < Epilogue::kSums; ++section) {
        const Panel panel = problem.PanelAt(section * columns + first, count);
        float* own = &sums[section * m * count];
        if (dots) {
          matrix.dot(panel, {in.data(), m, matrix.is_expert || m > kMostUnroundedTokens, own});
        } else {
          RunOnCpu(Gemm{Dtype::kFloat32, m, count, depth, Operand{in.data(), depth},
                        problem.AsOperand(matrix.dequantize(panel, buffer.data())), own, count});
        }
      }
      if (update.rank > 0) {
        const LowRank part{left.data(), &right[first * update.rank], update.rank};
        Gemm gemm = part.Into(Dtype::kFloat32, m, count, sums.data());
        gemm.accumulate = true;
        RunOnCpu(gemm);
      }
      StoreResults<T>(problem, matrix.index, epilogue, sums.data(), first, count);
    }
  });
}

}  // namespace

template <typename Epilogue>
void MultiplyOnCpu(const Problem& problem, const CpuMatrix& matrix, const Epilogue& epilogue) {
  DispatchHalf(problem.dtype,
               [&](auto type) { Multiply<decltype(type)>(problem, matrix, epilogue); });
}

template void MultiplyOnCpu(const Problem&, const CpuMatrix&, const AddBias&);
template void MultiplyOnCpu(const Problem&, const CpuMatrix&, const LowRankUpdate&);
template void MultiplyOnCpu(const Problem&, const CpuMatrix&, const SwiGlu&);

}  // namespace paddle_ext::quantized_gemm
