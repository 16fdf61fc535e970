// linear_cross_entropy (loss.h), on a layer of any kind.
//
// The logits are made once if the forward also makes the gradients, as the outputs `early_*`, which
// the backward then only scales by out_grad. That works for x's gradient, whose rows are separate.
// It works for a parameter's only if all rows have the same out_grad, and if the dtype has the
// range to do without a loss scale. In any other case the backward makes the logits again.
#include "layers/common_steps.h"
#include "linear/linear.h"
#include "loss/loss.h"

namespace paddle_ext::loss {
namespace {

using layers::Layer;

enum Reduction { kMean, kSum, kNone };

constexpr int kGradients = 5;
using Names = const char* const[kGradients];
constexpr Names kInputs = {"x", "weight", "bias", "lora_a", "lora_b"};
constexpr Names kEarly = {"early_x", "early_weight", "early_bias", "early_a", "early_b"};
constexpr Names kGrads = {"x_grad", "weight_grad", "bias_grad", "lora_a_grad", "lora_b_grad"};

// What a call may take beyond its inputs and gradients, and of that, what a GEMM's workspace may.
constexpr int64_t kBudgetBytes = 296 << 20, kPackedWorkspaceBytes = 64 << 20;
constexpr int kMostRoundedChunks = 8;

// In fp16, an early gradient of x is for this weight of each row, so that small terms survive.
constexpr double kFp16Boost = 256;

Reduction CheckReduction(const Call& call) {
  return Reduction(CheckOption(call, "reduction", {"mean", "sum", "none"}));
}

bool IsWanted(const Call& call, int gradient) { return call.attr<int>("wanted") >> gradient & 1; }

bool IsFp16(const Call& call) { return call["x"].dtype == Dtype::kFloat16; }

// The caller chooses this, because a graph infers the outputs' shapes without the dtypes.
bool IsEarly(const Call& call) { return call.attr<bool>("early"); }

void CheckEarly(const Call& call) {
  const bool has_params = call.attr<int>("wanted") >> 1 != 0;
  if (IsEarly(call) && has_params && (CheckReduction(call) == kNone || IsFp16(call))) {
    Refuse("early is True; it must be False for a parameter's gradient in float16 or unreduced");
  }
}

void InferShapes(Call& call) {
  const Arg &x = layers::CheckX(call), &labels = call["labels"];
  layers::Layers head = layers::LayersOf(call, {""});
  layers::CheckShapes(head);
  CheckHasAxis(x);
  CheckShape(x, WithLastSize(x.shape, head[0].features.k), "the last size is the weight's K");
  if (head[0].stored.n > 1 << 30) {
    Refuse("weight has N = ", head[0].stored.n, "; it must be at most 2^30");
  }
  if (!Matches(labels.shape, WithLastSize(x.shape, 1))) {
    CheckShape(labels, {x.shape.begin(), x.shape.end() - 1}, "x's without its last size");
  }
  if (const int rows = call.attr<int>("chunk_rows"); rows < 0 || rows % 8 != 0) {
    Refuse("chunk_rows is ", rows, "; it must be a multiple of 8, or 0 to fit the memory budget");
  }
  call.SetShape("out", CheckReduction(call) == kNone ? labels.shape : Shape{});
  for (int i = 0; i < kGradients; ++i) {
    const Shape& shape = call[kInputs[i]].shape;
    call.SetShape(kEarly[i], IsEarly(call) && IsWanted(call, i) ? shape : Shape{0});
    call.SetShape(kGrads[i], shape);
  }
}

void InferDtypes(Call& call) {
  const Arg& x = layers::CheckX(call);
  CheckDtype(call["labels"], {Dtype::kInt32, Dtype::kInt64});
  call.SetDtype("out", AccumulatorOf(layers::CheckDtypes(layers::LayersOf(call, {""}), x)));
  CheckEarly(call);
  for (int i = 0; i < kGradients; ++i) {
    const Arg& input = call[kInputs[i]];
    if (IsWanted(call, i)) {
      if (!input) Refuse(input.name, " is None; it must be a tensor, as its gradient is wanted");
      CheckDtype(input, kFloatTypes);
    }
    for (const char* name : {kEarly[i], kGrads[i]}) {
      call.SetDtype(name, IsWanted(call, i) ? input.dtype : x.dtype);
    }
  }
}

Labels LabelsOf(const Call& call) {
  const Arg& labels = call["labels"];
  return {labels.data, labels.dtype == Dtype::kInt64, labels.numel(),
          call.attr<int>("ignore_index")};
}

ListRows ListedRows(const Call& call) {
  const Labels labels = LabelsOf(call);
  auto* rows = static_cast<int64_t*>(call.Scratch(labels.size + 1, Dtype::kInt64));
  const ListRows list{labels, rows, rows + labels.size};
  call.Execute(list);
  return list;
}

RowWeights OutGradWeights(const Call& call) {
  const Arg& out_grad = call["out_grad"];
  return {1, out_grad.data, CheckReduction(call) == kNone, nullptr,
          out_grad.dtype == Dtype::kFloat64};
}

// One run over the labelled rows, which makes the losses, the gradients `names`, or both.
class Chunks {
 public:
  Chunks(const Call& call, const ListRows& list, const char* const* names)
      : call_(call), list_(list), head_(layers::LayersOf(call, {""})) {
    layers::CheckShapes(head_);
    dtype_ = layers::CheckDtypes(head_, call["x"]);
    for (int i = 0; i < kGradients; ++i) {
      if (names && IsWanted(call, i)) grads_[i] = call[names[i]], has_grads_ = true;
    }
    head_[0].grads = {{}, {}, grads_[3], grads_[4]};
    CheckLabels();
    // The GEMMs' sizes must be known here. While a graph is captured, they cover all the rows.
    count_ = list.labels.size;
    if (!call.device->IsCapturing()) call.device->Download(&count_, list.count, sizeof(count_));
    moves_rows_ = count_ < list.labels.size || call.device->IsCapturing();
  }

  void Run(void* losses, const RowWeights& weights) {
    const auto [k, n] = head_[0].stored;
    if (count_ == 0) {
      for (const Arg& grad : grads_) {
        if (grad) call_.device->Fill(grad.data, 0, grad.bytes());
      }
      return;
    }
    x_ = ReadAs(call_, call_["x"], dtype_, k);
    const Arg &x_grad = grads_[0], &weight_grad = grads_[1], &bias_grad = grads_[2];
    const Dtype wide = AccumulatorOf(dtype_);
    void* const dx = x_grad ? Staged(call_, x_grad, dtype_, k) : nullptr;
    if (dx && moves_rows_) call_.device->Fill(dx, 0, x_grad.rows() * k * SizeOf(dtype_));
    void* const bias_sums = bias_grad ? Staged(call_, bias_grad, wide, n) : nullptr;
    const Dtype sums_dtype = WeightSumsDtype();
    const int64_t weight_width = weight_grad ? weight_grad.shape[1] : 0;
    if (weight_grad) weight_sums_ = Staged(call_, weight_grad, sums_dtype, weight_width);
    for (int64_t first = 0, step = ChunkRows(sums_dtype); first < count_; first += step) {
      SoftmaxLoss softmax{dtype_, Min(step, count_ - first), head_[0].features.n};
      softmax.rows = list_.rows + first, softmax.labels = list_.labels, softmax.losses = losses;
      softmax.writes_grad = has_grads_, softmax.weights = weights;
      RunChunk(softmax, first, dx, bias_sums, sums_dtype);
    }
    if (weight_grad) Unstage(call_, weight_grad, weight_sums_, sums_dtype, weight_width);
    if (dx) Unstage(call_, x_grad, dx, dtype_, k);
    if (bias_sums) Unstage(call_, bias_grad, bias_sums, wide, n);
  }

 private:
  void CheckLabels() const {
    const int64_t classes = head_[0].features.n;
    for (int64_t row = 0; row < list_.labels.size && !call_.device->gpu(); ++row) {
      const int64_t label = list_.labels[row];
      if (list_.labels.IsIgnored(row) || (label >= 0 && label < classes)) continue;
      Refuse("labels[", row, "] is ", label, "; it must be from 0 to ", classes - 1,
             ", or ignore_index, which is ", list_.labels.ignore_index);
    }
  }

  int64_t WideSumsBytes() const { return grads_[1] ? grads_[1].numel() * sizeof(float) : 0; }

  // Each chunk that is added to a 16-bit gradient of the weight rounds it again. So the sums are in
  // fp32 if that fits in half the budget; and beyond the budget, if the chunks are many.
  Dtype WeightSumsDtype() const {
    const int64_t chunks = CeilDiv(count_, ChunkRows(dtype_));
    const bool is_wide = chunks > (WideSumsBytes() <= kBudgetBytes / 2 ? 1 : kMostRoundedChunks);
    return is_wide ? AccumulatorOf(dtype_) : dtype_;
  }

  // As many rows as the budget allows in whole GEMM tiles, shared evenly among the chunks.
  int64_t ChunkRows(Dtype sums_dtype) const {
    if (const int given = call_.attr<int>("chunk_rows")) return given;
    const auto [k, n] = head_[0].stored;
    const int64_t sums =
        sums_dtype != dtype_ && WideSumsBytes() <= kBudgetBytes / 2 ? WideSumsBytes() : 0;
    const int64_t row_bytes = Max((n + 2 * k) * SizeOf(dtype_), 1);
    const auto rows_beside = [&](int64_t workspace) {
      const int64_t fitting = (kBudgetBytes - workspace - sums) / row_bytes;
      const int64_t tile = fitting >= 128 ? 128 : 8, most = Max(fitting / tile, 1) * tile;
      return RoundUp(CeilDiv(count_, CeilDiv(count_, most)), tile);
    };
    if (!head_[0].steps().is_float) return rows_beside(kPackedWorkspaceBytes);
    const int64_t rows = rows_beside(kGemmWorkspaceBytes);
    const Gpu* gpu = call_.device->gpu();
    return gpu ? rows_beside(WorkspaceToSplit(rows, k, n, *gpu)) : rows;
  }

  void RunChunk(SoftmaxLoss softmax, int64_t first, void* dx, void* bias_sums, Dtype sums_dtype) {
    const ScratchScope scope(*call_.device);
    Layer& layer = head_[0];
    const int64_t m = softmax.lines, k = layer.stored.k, n = layer.stored.n;
    const auto part_of = [&](const void* whole) {
      return moves_rows_ ? call_.Scratch(m * k, dtype_) : Advance(whole, first * k, dtype_);
    };
    const auto move = [&](bool scatters, void* part, const void* whole) {
      if (!moves_rows_) return;
      RunElementwise(call_, MoveRows{dtype_, scatters, m, k, softmax.rows, {part, k}, {whole, k}});
    };
    void *x = part_of(x_), *logits = call_.Scratch(m * n, dtype_);
    move(false, x, x_);
    layer.grads.accumulate = first > 0;
    layers::Siblings head(call_, head_, dtype_, m, call_.Scratch(m * layer.rank, dtype_), first);
    head.Run(head.Projections(x));
    head.Multiply(0, x, logits);
    softmax.logits = {logits, n};
    call_.Execute(softmax);
    if (!has_grads_) return;

    head.StartBackward(dx);
    head.Run(head.OutGradProducts(0, logits));
    if (dx) {
      void* part = part_of(dx);
      head.InputGrad({logits}, part);
      move(true, part, dx);
    }
    head.Run(head.InputProducts(x));
    if (bias_sums && n > 0) {
      call_.Execute(ColumnSum{dtype_, m, n, logits, bias_sums, AccumulatorOf(dtype_), first > 0});
    }
    if (weight_sums_) {
      const linear::LinearProblem problem{
          dtype_, m, k, n, layer.steps().is_transposed, false, layer.allows_tf32(), x, nullptr};
      Gemm gemm = linear::LinearV2Grad{problem, logits, nullptr, weight_sums_}.WeightGrad();
      gemm.out_dtype = sums_dtype, gemm.accumulate = first > 0;
      call_.Execute(gemm);
    }
  }

  const Call& call_;
  const ListRows list_;
  layers::Layers head_;
  Dtype dtype_;
  Arg grads_[kGradients];
  bool has_grads_ = false, moves_rows_;
  int64_t count_;
  const void* x_;
  void* weight_sums_ = nullptr;
};

void RunForward(const Call& call) {
  const Arg& out = call["out"];
  const Reduction reduction = CheckReduction(call);
  const ListRows list = ListedRows(call);
  const int64_t size = list.labels.size, *divisor = reduction == kMean ? list.count : nullptr;
  void* losses = reduction == kNone ? out.data : call.Scratch(size, out.dtype);
  call.device->Fill(losses, 0, size * SizeOf(out.dtype));
  const RowWeights weights =
      IsFp16(call) ? RowWeights{kFp16Boost} : RowWeights{1, nullptr, false, divisor};
  Chunks(call, list, IsEarly(call) ? kEarly : nullptr).Run(losses, weights);
  if (reduction != kNone) call.Execute(SumLosses{out.dtype, size, losses, divisor, out.data});
}

void RunGrad(const Call& call) {
  const ListRows list = ListedRows(call);
  const int64_t* divisor = CheckReduction(call) == kMean ? list.count : nullptr;
  RowWeights weights = OutGradWeights(call);
  bool has_early = IsEarly(call);
  for (int i = 0; i < kGradients; ++i) has_early &= call[kEarly[i]] || !IsWanted(call, i);
  if (!has_early || IsFp16(call)) weights.count = divisor;
  if (!has_early) return Chunks(call, list, kGrads).Run(nullptr, weights);
  if (IsFp16(call)) weights.factor = 1 / kFp16Boost;
  for (int i = 0; i < kGradients; ++i) {
    const Arg& grad = call[kGrads[i]];
    if (!grad) continue;
    RunElementwise(call, ScaleGrad{grad.dtype, grad.rows(), grad.shape.back(), call[kEarly[i]].data,
                                   grad.data, weights, i == 0 ? list.labels : Labels{}});
  }
}

const Op kLoss = layers::OnLayers({"linear_cross_entropy",
                                   {{"labels"}},
                                   {"out", kEarly[0], kEarly[1], kEarly[2], kEarly[3], kEarly[4]},
                                   {{"ignore_index", AttrType::kInt},
                                    {"reduction", AttrType::kString},
                                    {"early", AttrType::kBool},
                                    {"chunk_rows", AttrType::kInt}},
                                   {InferShapes, InferDtypes, RunForward}},
                                  {""});

std::vector<Input> GradInputs() {
  std::vector<Input> inputs = kLoss.inputs;
  for (int i = 0; i < kGradients; ++i) inputs.push_back(Expendable(kEarly[i], kGrads[i]));
  inputs.push_back({"out_grad"});
  return inputs;
}

const bool kRegistered = RegisterInOneForm<kLoss>(layers::TrainedInputs({""}), GradInputs(),
                                                  {InferShapes, InferDtypes, RunGrad});

}  // namespace
}  // namespace paddle_ext::loss
