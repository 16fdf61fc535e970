// Rank attention on the CPU: the live pairs are grouped by block, and each group is gathered in
// batches for a threaded BLAS product.
#include <algorithm>
#include <utility>
#include <vector>

#include "common/gemm.h"
#include "common/numbers.h"
#include "common/parallel.h"
#include "rank_attention/rank_attention.h"

namespace paddle_ext::rank_attention {
namespace {

// Live pairs of one block, as parallel lists.
struct Batch {
  int64_t block;
  std::vector<int64_t> rows, peers, pairs;
};

template <typename Body>
void ForEachBatch(const RankTable& table, Body body) {
  constexpr size_t kBatchSize = 2048;
  std::vector<Batch> batches(table.dead());
  for (int pair = 0; pair < table.pairs(); ++pair) {
    const int row = pair / table.max_rank, slot = pair % table.max_rank;
    const int block = table.Block(row, slot);
    if (block == table.dead()) continue;
    Batch& batch = batches[block];
    batch.block = block;
    batch.rows.push_back(row);
    batch.peers.push_back(table.Peer(row, slot));
    batch.pairs.push_back(pair);
    if (batch.rows.size() == kBatchSize) body(std::exchange(batch, {}));
  }
  for (const Batch& batch : batches) {
    if (!batch.rows.empty()) body(batch);
  }
}

template <typename T>
Operand Gather(const void* matrix, int64_t width, const std::vector<int64_t>& rows,
               std::vector<T>& buffer) {
  buffer.resize(rows.size() * width);
  ParallelForEach(rows.size(), width, [&](int64_t i) {
    std::copy_n(static_cast<const T*>(matrix) + rows[i] * width, width, &buffer[i * width]);
  });
  return {buffer.data(), width};
}

template <typename T>
void AddTo(T* to, const T* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += values[i];
}

template <typename T>
void Product(const RankProduct& product) {
  const int64_t depth = product.depth(), width = product.width();
  T* out = static_cast<T*>(product.out);
  std::fill_n(out, product.table.rows * width, 0);
  std::vector<T> gathered, terms;
  ForEachBatch(product.table, [&](const Batch& batch) {
    const auto& sources = product.transposed ? batch.rows : batch.peers;
    const auto& targets = product.transposed ? batch.peers : batch.rows;
    const int64_t count = sources.size();
    const T* param = static_cast<const T*>(product.param) + batch.block * depth * width;
    terms.resize(count * width);
    RunOnCpu(Gemm{product.dtype,
                  count,
                  width,
                  depth,
                  Gather(product.in, depth, sources, gathered),
                  {param, product.c, product.transposed},
                  terms.data(),
                  width});
    for (int64_t i = 0; i < count; ++i) AddTo(out + targets[i] * width, &terms[i * width], width);
  });
}

template <typename T>
void ParamGrad(const RankAttentionGrad& grad) {
  const int64_t size = grad.d * grad.c;
  T* out = static_cast<T*>(grad.param_grad);
  std::fill_n(out, grad.table.dead() * size, 0);
  std::vector<T> features, gradients, sum(size);
  ForEachBatch(grad.table, [&](const Batch& batch) {
    Operand left =
        Gather(grad.features, grad.d, grad.gathered ? batch.pairs : batch.peers, features);
    left.transposed = true;
    RunOnCpu(Gemm{grad.dtype, grad.d, grad.c, static_cast<int64_t>(batch.rows.size()), left,
                  Gather(grad.out_grad, grad.c, batch.rows, gradients), sum.data(), grad.c});
    AddTo(out + batch.block * size, sum.data(), size);
  });
}

template <typename T>
void Helpers(const RankHelpers& job) {
  const RankTable& table = job.table;
  ParallelForEach(job.padded_rows, table.max_rank * job.d, [&](int64_t row) {
    static_cast<T*>(job.ins_rank)[row] = row < table.rows ? table.Rank(row) : -1;
    for (int part = 0; part < table.max_rank; ++part) {
      T* to = static_cast<T*>(job.input_help) + (row * table.max_rank + part) * job.d;
      std::fill_n(to, job.d, 0);
      int terms = 0;
      job.ForEachSlotOf(job.order, row, part, [&](int, int slot) {
        const T* from = static_cast<const T*>(job.x) + table.Peer(row, slot) * job.d;
        for (int64_t i = 0; i < job.d; ++i) to[i] = terms ? to[i] + from[i] : from[i];
        ++terms;
      });
    }
  });
}

}  // namespace

void RunOnCpu(const RankProduct& product) {
  DispatchWide(product.dtype, [&](auto type) { Product<decltype(type)>(product); });
}

void RunOnCpu(const RankAttentionGrad& grad) {
  DispatchWide(grad.dtype, [&](auto type) { ParamGrad<decltype(type)>(grad); });
}

void RunOnCpu(const RankHelpers& helpers) {
  DispatchWide(helpers.dtype, [&](auto type) { Helpers<decltype(type)>(helpers); });
}

void RunOnCpu(const SlotTable& job) {
  DispatchWide(job.dtype, [&](auto type) {
    for (int64_t row = 0; row < job.rows; ++row) job.WriteRow<decltype(type)>(row);
  });
}

}  // namespace paddle_ext::rank_attention
