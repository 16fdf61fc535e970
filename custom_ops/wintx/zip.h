// The encoder of the 2-bit formats, for the host and the device. It minimizes each column's sum of
// importance[k] * (W[k, n] - decoded[k, n])^2.
//
// A column's super scale and codebook are found by trial. For each candidate every group finds or
// estimates its least error (search.h), and the column keeps the candidate with the least in all.
// Each group then searches for its best local scale and codes. Each pass is a functor over groups
// or over columns, with the columns running fastest.
#pragma once

#include "wintx/search.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {

// One [groups * 64, columns] matrix after another. A column with NaN or Inf gets a NaN super scale.
struct WinxZip {
  WintxFormat format;
  Dtype dtype;
  int64_t batch, groups, columns;
  const void* weight;
  const float* importance;  // [groups * 64], or null.
  void* zipped;
  uint8_t* local_scale;
  float *code_scale, *code_zp;
  void* super_scale;
};

struct Candidate {
  float super;
  int book;
};

struct ColumnSearch {
  Candidate best;
  double error;
  float top_importance;
};

struct ZipScratch {
  double* by_group;
  ColumnSearch* by_column;

  ZipScratch(const WinxZip& zip, Arena& arena)
      : by_group(arena.Take<double>(zip.groups * zip.columns)),
        by_column(arena.Take<ColumnSearch>(zip.columns)) {}
};

inline const KernelName kEncodeKernel{"encode"};

inline Choice Choose(const WinxZip& zip, const Gpu&) {
  Arena arena;
  const ZipScratch scratch(zip, arena);
  return {kEncodeKernel, arena.bytes()};
}

void RunOnCpu(const WinxZip& zip);
Status Launch(const WinxZip& zip, const Queue& queue);

template <typename T, typename Search>
class ZipPass {
 public:
  enum Kind { kMeasure, kStart, kEstimate, kTry, kKeep, kWrite };

  ZipPass(const WinxZip& zip, const ZipScratch& scratch, int64_t entry)
      : zip_(zip), scratch_(scratch), entry_(entry) {}

  // `for_each(count, cost, body)` runs body(index) for each index, after all that came before.
  template <typename ForEach>
  Status RunAll(ForEach for_each) {
    const int64_t columns = zip_.columns, cells = zip_.groups * columns;
    RETURN_IF_ERROR(for_each(cells, kWintxGroup, Pass<kMeasure>{*this}));
    RETURN_IF_ERROR(for_each(columns, zip_.groups, Pass<kStart>{*this}));
    RETURN_IF_ERROR(ChooseCandidates(for_each));
    return for_each(CeilDiv(Max(zip_.groups, 1), 2) * columns, 1 << 15, Pass<kWrite>{*this});
  }

  template <Kind kKind>
  struct Pass;

 private:
  static constexpr bool kIsInt2 = std::is_same_v<Search, Int2Search>;
  static constexpr float kSmallest = std::is_same_v<T, Half> ? 0x1p-24f : 0x1p-133f;
  static constexpr float kLargest = std::is_same_v<T, Half> ? 65504 : 0x1.fep127f;

  // Estimates of the groups' errors rank signs and codebooks well if there are many groups, which
  // count equally. They cannot tell sizes of the super scale apart.
  template <typename ForEach>
  Status ChooseCandidates(ForEach for_each) {
    if constexpr (kIsInt2) {
      if (zip_.groups > 16 && !zip_.importance)
        return RunTrials<kEstimate>(Search::kEstimatedTrials, for_each);
    }
    return RunTrials<kTry>(Search::kTrials, for_each);
  }

  template <Kind kKind, typename Trials, typename ForEach>
  Status RunTrials(const Trials& trials, ForEach for_each) {
    for (const Trial& trial : trials) {
      trial_ = trial;
      RETURN_IF_ERROR(for_each(zip_.groups * zip_.columns, 1 << 15, Pass<kKind>{*this}));
      RETURN_IF_ERROR(for_each(zip_.columns, zip_.groups, Pass<kKeep>{*this}));
    }
    return {};
  }

  HOST_DEVICE float WeightAt(int64_t group, int row, int64_t n) const {
    const int64_t k = (entry_ * zip_.groups + group) * kWintxGroup + row;
    return Widen(static_cast<const T*>(zip_.weight)[k * zip_.columns + n]);
  }

  // The largest step that the group may want.
  HOST_DEVICE void Measure(int64_t group, int64_t n) const {
    double squares = 0, peak = 0;
    for (int row = 0; row < kWintxGroup; ++row) {
      const double value = WeightAt(group, row, n);
      squares += value * value, peak = fmax(peak, fabs(value));
    }
    const double step = Search::TopStep(sqrt(squares / kWintxGroup), peak);
    scratch_.by_group[group * zip_.columns + n] = squares < INFINITY ? step : INFINITY;
  }

  HOST_DEVICE void Start(int64_t n) const {
    double step = 0;
    for (int64_t g = 0; g < zip_.groups; ++g)
      step = fmax(step, scratch_.by_group[g * zip_.columns + n]);
    float top = 0;
    for (int64_t k = 0; zip_.importance && k < zip_.groups * kWintxGroup; ++k) {
      const float importance = zip_.importance[k];
      top = fmaxf(top, importance >= 0 ? importance : INFINITY);
    }
    const bool finite = step < INFINITY && top < INFINITY;
    scratch_.by_column[n] = {
        {finite ? static_cast<float>(step / Search::kMaxLocal) : NAN, 0}, INFINITY, top};
  }

  // Its scale is a T that is not zero, and under which no code overflows.
  HOST_DEVICE Candidate CandidateFor(int64_t n) const {
    const Candidate best = scratch_.by_column[n].best;
    const float wanted = best.super * trial_.factor;
    const float most = kLargest / ((Search::kMaxLocal + 1) * Search::kMaxLevel);
    // Subnormal scales are far apart, and one that is too small would clip: they round up.
    const float units = fabsf(wanted) / kSmallest;
    const float size =
        fminf(units < 128 ? fmaxf(ceilf(units), 1) * kSmallest : fabsf(wanted), most);
    return {wanted == wanted ? Widen(Narrow<T>(copysignf(size, wanted))) : NAN,
            trial_.book < 0 ? best.book : trial_.book};
  }

  HOST_DEVICE Group Load(int64_t group, int64_t n, float super) const {
    constexpr float kLeastImportance = 1e-6f;  // Or a group that nobody uses would be dropped.
    const float top = scratch_.by_column[n].top_importance;
    Group values;
    values.is_weighted = top > 0 && super == super;
    for (int row = 0; row < kWintxGroup; ++row) {
      values.at[row] = super == super ? WeightAt(group, row, n) / super : 0;
      values.importance[row] =
          values.is_weighted
              ? fmaxf(zip_.importance[group * kWintxGroup + row] / top, kLeastImportance)
              : 1;
    }
    return values;
  }

  template <bool kEstimates>
  HOST_DEVICE void Try(int64_t group, int64_t n) const {
    const auto [super, book] = CandidateFor(n);
    const Group values = Load(group, n, super);
    double error;
    if constexpr (kEstimates) {
      error = Search::Estimate(values, book);
    } else {
      error = Search::BestLocal(values, book).error;
    }
    scratch_.by_group[group * zip_.columns + n] = error * super * super;
  }

  HOST_DEVICE void Keep(int64_t n) const {
    double error = 0;
    for (int64_t g = 0; g < zip_.groups; ++g) error += scratch_.by_group[g * zip_.columns + n];
    ColumnSearch& column = scratch_.by_column[n];
    if (error < column.error) column.best = CandidateFor(n), column.error = error;
  }

  // Two groups, since they may share a byte.
  HOST_DEVICE void Write(int64_t pair, int64_t n) const {
    using Word = typename Search::Word;
    const auto [super, book] = scratch_.by_column[n].best;
    const int64_t columns = zip_.columns, own = entry_ * columns + n;
    int nibbles = 0;
    for (int64_t group = 2 * pair; group < Min(2 * pair + 2, zip_.groups); ++group) {
      const Group values = Load(group, n, super);
      const int local = Search::BestLocal(values, book).local;
      const int64_t first = (entry_ * zip_.groups + group) * PackedRowsPerGroup(zip_.format);
      Search::Write(values, book, local, static_cast<Word*>(zip_.zipped) + first * columns + n,
                    columns);
      nibbles |= local << (group % 2 ? 0 : 4);
    }
    if (pair == 0) static_cast<T*>(zip_.super_scale)[own] = Narrow<T>(super);
    if constexpr (kIsInt2) {
      const int64_t pairs = CeilDiv(zip_.groups, 2);
      if (pair < pairs) zip_.local_scale[(entry_ * pairs + pair) * columns + n] = nibbles;
      if (pair == 0) zip_.code_scale[own] = Search::Book(book).scale / 256.0f;
      if (pair == 0) zip_.code_zp[own] = Search::Book(book).zp / 256.0f;
    }
  }

  WinxZip zip_;
  ZipScratch scratch_;
  int64_t entry_;
  Trial trial_{};
};

template <typename T, typename Search>
template <typename ZipPass<T, Search>::Kind kKind>
struct ZipPass<T, Search>::Pass : ZipPass {
  HOST_DEVICE void operator()(int64_t index) const {
    const int64_t outer = index / zip_.columns, n = index % zip_.columns;
    if constexpr (kKind == kMeasure) Measure(outer, n);
    if constexpr (kKind == kStart) Start(n);
    if constexpr (kKind == kEstimate || kKind == kTry) Try<kKind == kEstimate>(outer, n);
    if constexpr (kKind == kKeep) Keep(n);
    if constexpr (kKind == kWrite) Write(outer, n);
  }
};

template <typename ForEach>
Status Zip(const WinxZip& zip, void* workspace, ForEach for_each) {
  Arena arena(workspace);
  const ZipScratch scratch(zip, arena);
  for (int64_t entry = 0; entry < zip.batch; ++entry) {
    RETURN_IF_ERROR(DispatchHalf(zip.dtype, [&](auto type) {
      using T = decltype(type);
      return zip.format == WintxFormat::kInt2
                 ? ZipPass<T, Int2Search>(zip, scratch, entry).RunAll(for_each)
                 : ZipPass<T, Int25Search>(zip, scratch, entry).RunAll(for_each);
    }));
  }
  return {};
}

}  // namespace paddle_ext::wintx
