#include "layers/layer.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "op/registry.h"
#include "weight_only/permute.h"

namespace paddle_ext::layers {
namespace {

// The weight's tensors come first.
constexpr const char* kInputs[] = {"weight",      "packed_1", "packed_2", "packed_3", "packed_4",
                                   "permutation", "bias",     "lora_a",   "lora_b",   "seed"};
constexpr size_t kWeightTensors = 5;

struct KnownFamily : Family {
  const Vocabulary* vocabulary;
};

std::deque<KnownFamily>& Families() {
  static std::deque<KnownFamily> families;
  return families;
}

const KnownFamily& FamilyOf(const std::string& algo, std::string_view prefix, bool is_stack) {
  const auto algos = is_stack ? &Family::stack_algos : &Family::algos;
  for (const KnownFamily& family : Families()) {
    if (std::count((family.*algos).begin(), (family.*algos).end(), algo)) return family;
  }
  std::string known = is_stack ? "" : ", 'float', 'transposed'";
  for (const KnownFamily& family : Families()) {
    for (const std::string& name : family.*algos) known += ", '" + name + "'";
  }
  Refuse(prefix, "algo is '", algo, "'; it must be one of", known.substr(1));
}

// The arguments whose names have this prefix, without it.
Call PartOf(const Call& whole, std::string_view prefix) {
  static const Vocabulary kGradients = {"weight_grad", "bias_grad", "lora_a_grad", "lora_b_grad"};
  const auto has_prefix = [&](std::string_view name) { return name.rfind(prefix, 0) == 0; };
  const auto copy = [&](const std::vector<Arg>& from, std::vector<Arg>& to) {
    to.reserve(std::size(kInputs));
    for (const Arg& arg : from) {
      if (has_prefix(arg.name)) to.emplace_back(arg).name.remove_prefix(prefix.size());
    }
  };
  Call part{&kGradients};
  part.device = whole.device;
  copy(whole.inputs, part.inputs), copy(whole.outputs, part.outputs);
  part.attrs.reserve(std::size(kInputs));
  for (const auto& [name, value] : whole.attrs) {
    if (has_prefix(name)) part.attrs.emplace_back(name.substr(prefix.size()), value);
  }
  return part;
}

}  // namespace

bool AddFamily(Family family) {
  const Vocabulary* vocabulary = FindOp(family.op.name)->vocabulary;
  Families().push_back({std::move(family), vocabulary});
  return true;
}

Op WithLayer(Op op, const std::string& prefix) {
  for (const char* name : kInputs) op.inputs.push_back(Optional(prefix + name));
  for (const Attr& attr : std::initializer_list<Attr>{{"algo", AttrType::kString},
                                                      {"group_size", AttrType::kInt},
                                                      {"in_features", AttrType::kInt},
                                                      {"out_features", AttrType::kInt},
                                                      {"fp8_grad", AttrType::kBool},
                                                      {"allow_tf32", AttrType::kBool},
                                                      {"scaling", AttrType::kDouble},
                                                      {"dropout", AttrType::kDouble}}) {
    op.attrs.push_back({prefix + attr.name, attr.type});
  }
  return op;
}

std::vector<std::string> TrainedInputs(const std::vector<std::string>& prefixes) {
  std::vector<std::string> names = {"x"};
  for (const std::string& prefix : prefixes) {
    for (const char* name : kTrained) names.push_back(prefix + name);
  }
  return names;
}

Layer::Layer(const Call& call, const WeightSteps& steps)
    : grads{steps.is_float ? call["weight_grad"] : Arg{}, call["bias_grad"], call["lora_a_grad"],
            call["lora_b_grad"]},
      call_(call),
      steps_(&steps) {}

Layer::Layer(const Call& whole, std::string_view prefix, bool is_stack)
    : call_(PartOf(whole, prefix)), is_stack_(is_stack) {
  const auto algo = call_.attr<std::string>("algo");
  if (algo.empty() && !is_stack) return;
  const bool is_float = !is_stack && (algo == "float" || algo == "transposed");
  const KnownFamily* family = is_float ? nullptr : &FamilyOf(algo, prefix, is_stack);
  if (!call_["weight"]) Refuse(prefix, "weight is None; it must be a tensor");
  grads = {call_["weight_grad"], call_["bias_grad"], call_["lora_a_grad"], call_["lora_b_grad"]};
  permutation_ = call_["permutation"];
  if (is_float) {
    steps_ = algo == "float" ? &kFloatWeight : &kTransposedWeight;
    if (permutation_) Refuse(prefix, "permutation is given; it must be None for a float weight");
    return;
  }
  steps_ = &family->steps, call_.vocabulary = family->vocabulary;
  Arg* tensors = call_.inputs.data() + (&call_["weight"] - call_.inputs.data());
  for (size_t i = 0; i < Min(family->tensors.size(), kWeightTensors); ++i) {
    const std::string& name = family->tensors[i];
    const auto needs = [&](const Input& input) { return input.name == name && !input.optional; };
    if (!tensors[i] && std::any_of(family->op.inputs.begin(), family->op.inputs.end(), needs)) {
      Refuse(prefix, name, " is None; it must be a tensor for ", algo);
    }
    tensors[i].name = name;
  }
  call_.attrs.emplace_back(family->algo_attr,
                           family->algo_value.empty() ? algo : family->algo_value);
}

Dtype Layer::CheckDtypes(const Arg& x) const {
  CheckDtype(x, kFloatTypes);
  for (const char* name : {"bias", "lora_a", "lora_b"}) CheckDtype(call_[name], kFloatTypes);
  CheckDtype(call_["seed"], {Dtype::kInt64});
  CheckDtype(permutation_, {Dtype::kInt32});
  return steps_->gemm_dtype(call_, x);
}

// Leaves each tensor with the shape of one matrix's.
void Layer::CheckStackShapes() {
  const Arg& first = *std::find_if(call_.inputs.begin(), call_.inputs.end(),
                                   [](const Arg& arg) { return arg.present; });
  CheckRank(first, 3, "a packed matrix for each expert");
  groups.groups = first.shape[0];
  for (Arg& arg : call_.inputs) {
    if (!arg || arg.name == "seed") continue;
    if (arg.name == "bias" || arg.name == "permutation") {
      Refuse(arg.name, " is given; it must be None for experts");
    }
    if (arg.rank() < 2 || !Matches({arg.shape[0]}, {groups.groups})) {
      Refuse(arg.name, " has shape ", arg.shape, "; it must have a first axis for the ",
             groups.groups, " experts");
    }
    arg.shape.erase(arg.shape.begin());
  }
}

void Layer::CheckShapes() {
  if (is_stack_) CheckStackShapes();
  features = steps_->features(call_), stored = steps_->stored(call_);
  CheckShape(call_["bias"], {features.n}, "the weight's N");
  CheckShape(permutation_, {stored.k}, "the packed weight's K");
  CheckShape(permutation_, {features.k}, "in_features");
  const Arg &a = call_["lora_a"], &b = call_["lora_b"];
  if (!a && !b) return;
  if (!a || !b) Refuse((a ? b : a).name, " is None; it must be a tensor, as the other adapter is");
  const double scaling = call_.attr<double>("scaling"), rate = call_.attr<double>("dropout");
  if (!std::isfinite(scaling)) Refuse("scaling is ", scaling, "; it must be finite");
  if (!(rate >= 0 && rate < 1)) {
    Refuse("dropout is ", rate, "; it must be at least 0 and less than 1");
  }
  CheckRank(a, 2, "[K, rank]");
  CheckShape(a, {features.k, a.shape[1]}, "[K, rank]");
  CheckShape(b, {a.shape[1], features.n}, "[rank, N]");
  CheckShape(call_["seed"], {1}, "one value");
  rank = a.shape[1] < 0 ? kUnknown : RoundUp(a.shape[1], lora::kRankStep);
}

lora::Adapter Layer::A(bool is_grad) const {
  const Arg& a = call_["lora_a"];
  const int64_t k = a.shape[0], r = a.shape[1];
  return {is_grad ? grads.lora_a.data : a.data,
          a.dtype,
          k,
          r,
          r,
          1,
          1 / (1 - dropout()),
          grads.accumulate,
          k * r};
}

lora::Adapter Layer::B(bool is_grad) const {
  const Arg& b = call_["lora_b"];
  const int64_t r = b.shape[0], n = b.shape[1];
  return {is_grad ? grads.lora_b.data : b.data, b.dtype,          n,    r, 1, n,
          call_.attr<double>("scaling"),        grads.accumulate, r * n};
}

lora::Mask Layer::MaskFrom(int64_t first_row) const {
  if (rank == 0 || dropout() == 0) return {};
  return {static_cast<const int64_t*>(call_["seed"].data), uint32_t(dropout() * 32768),
          first_row * stored.k / lora::Mask::kRun};
}

void Layer::Multiply(Problem problem, LowRankUpdate epilogue) const {
  if (problem.m * problem.width == 0) return;
  const ScratchScope scope(*call_.device);
  if (!permutation_ || stored.k == 0) return steps_->multiply(call_, problem, epilogue, groups);
  const auto* order = static_cast<const int32_t*>(permutation_.data);
  void* permuted = call_.Scratch(problem.m * stored.k, problem.dtype);
  weight_only::Permute permute{problem.dtype, problem.backward, problem.m, stored.k, 1, order};
  if (!problem.backward) {
    permute.from = problem.in, permute.to = permuted, problem.in = permuted;
    call_.Execute(permute);
    return steps_->multiply(call_, problem, epilogue, groups);
  }
  // The update, and what `out` holds, are in x's order. A rank of 0 gives zeros.
  Gemm update = epilogue.update.Into(problem.dtype, problem.m, problem.width, problem.out);
  update.accumulate = epilogue.onto_out;
  call_.Execute(update);
  permute.from = permuted, permute.to = std::exchange(problem.out, permuted);
  permute.accumulate = true;
  steps_->multiply(call_, problem, {}, groups);
  call_.Execute(permute);
}

}  // namespace paddle_ext::layers
