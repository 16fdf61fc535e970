#include "binding/registry.h"

#include <array>
#include <deque>
#include <utility>

#include "binding/checks.h"
#include "binding/errors.h"
#include "binding/run.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_ext {
namespace {

using Anys = std::vector<paddle::any>;
using Shapes = std::vector<Shape>;
using Types = std::vector<phi::DataType>;

struct Entry {
  std::string name;
  int order;
  Op op;
};

std::deque<Entry>& Entries() {
  static std::deque<Entry> entries;
  return entries;
}

// Entries move between tables as nodes, so pointers into them stay good.
using Table = std::unordered_map<std::string, std::vector<paddle::OpMetaInfo>>;

Table& PaddleTable() { return const_cast<Table&>(paddle::OpMetaInfoMap::Instance().GetMap()); }

// Never destroyed: only Paddle knows the size of an entry, which depends on how it was built.
Table& Withheld() {
  static Table& table = *new Table;
  return table;
}

// Paddle 2.6 has no double attribute. A double `a` travels as the float `a` and as `a_bits`, its
// exact bits; zero bits mean that the float is all there is.
std::vector<std::string> Declare(const std::vector<Attr>& attrs) {
  constexpr const char* kTypes[] = {": bool", ": int", ": float", ": std::string"};
  std::vector<std::string> declared;
  for (const Attr& attr : attrs) {
    declared.push_back(attr.name + kTypes[static_cast<int>(attr.type)]);
    if (attr.type == AttrType::kDouble) declared.push_back(attr.name + "_bits: int64_t");
  }
  return declared;
}

Call CallWith(const Op& op, const Anys& values) {
  Call call = BlankCall(op);
  size_t next = 0;
  const auto take = [&](auto type) { return paddle::any_cast<decltype(type)>(values.at(next++)); };
  for (const Attr& attr : op.attrs) {
    AttrValue& value = call.attrs.emplace_back(attr.name, false).second;
    if (attr.type == AttrType::kBool) value = take(bool{});
    if (attr.type == AttrType::kInt) value = take(int{});
    if (attr.type == AttrType::kString) value = take(std::string{});
    if (attr.type == AttrType::kDouble) {
      const float rounded = take(float{});
      const int64_t bits = take(int64_t{});
      value = bits ? BitCast<double>(bits) : double{rounded};
    }
  }
  return call;
}

void Kernel(const Op& op, paddle::CustomOpKernelContext* context) {
  if (!op.steps.run) {
    throw std::runtime_error("this op has no gradient; second derivatives are not supported");
  }
  std::vector<const paddle::Tensor*> inputs;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const paddle::Tensor& tensor = context->InputAt(context->InputRangeAt(i).first);
    inputs.push_back(tensor.defined() ? &tensor : nullptr);
  }
  Call call = CallWith(op, context->Attrs());
  const std::vector<paddle::Tensor> outputs = Run(op, inputs, call);
  for (size_t i = 0; i < outputs.size(); ++i) {
    // Paddle makes no room for the gradient of an absent input.
    const auto [first, end] = context->OutputRangeAt(i);
    if (first != end && op.InPlaceOf(i) < 0)
      paddle::AssignTensorImpl(outputs[i], context->MutableOutputAt(first));
  }
}

// Paddle 3 ends the process if inference throws while a graph is being built. So a bad call gets
// placeholders here, and its error from the kernel, or earlier from Python (see `check` in
// module.cc).
void InferQuietly(void (*infer)(Call&), Call& call) try {
  infer(call);
} catch (const std::invalid_argument&) {
  for (Arg& output : call.outputs) output = {output.name, true, {1}, Dtype::kFloat32};
}

Shapes InferShapes(const Op& op, const Shapes& shapes, const Anys& attrs) {
  Call call = CallWith(op, attrs);
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    call.inputs[i].shape = shapes.at(i);
    call.inputs[i].present = !op.inputs[i].optional || !shapes[i].empty();
  }
  InferQuietly(op.steps.infer_shapes, call);
  Shapes inferred;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (op.InPlaceOf(i) < 0) inferred.push_back(call.outputs[i].shape);
  }
  return inferred;
}

Types InferDtypes(const Op& op, const Types& types, const Anys& attrs) {
  Call call = CallWith(op, attrs);
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    call.inputs[i].dtype = FromPaddle(types.at(i));
    call.inputs[i].present = types[i] != phi::DataType::UNDEFINED;
  }
  InferQuietly(op.steps.infer_dtypes, call);
  Types inferred;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (op.InPlaceOf(i) < 0) inferred.push_back(ToPaddle(call.outputs[i].dtype));
  }
  return inferred;
}

// Paddle takes bare function pointers, so each entry needs functions of its own.
struct Callbacks {
  paddle::KernelFunc kernel;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_dtypes;
};

template <typename Function, typename... Args>
[[gnu::noinline]] auto CallEntry(size_t index, Function function, const Args&... args) {
  const Op& op = Entries()[index].op;
  return WithPaddleErrors(op, [&] { return function(op, args...); });
}

template <size_t... kIndex>
constexpr std::array<Callbacks, sizeof...(kIndex)> MakeCallbacks(std::index_sequence<kIndex...>) {
  return {
      Callbacks{[](paddle::CustomOpKernelContext* context) { CallEntry(kIndex, Kernel, context); },
                [](const Shapes& shapes, const std::vector<Shapes>&, const Anys& attrs) {
                  return CallEntry(kIndex, InferShapes, shapes, attrs);
                },
                [](const Types& types, const std::vector<Types>&, const Anys& attrs) {
                  return CallEntry(kIndex, InferDtypes, types, attrs);
                }}...};
}

constexpr auto kCallbacks = MakeCallbacks(std::make_index_sequence<320>());

// Puts the entry at `index` in Paddle's table of custom ops.
void Describe(std::string full_name, size_t index, const Op& declared) {
  const Callbacks& callbacks = kCallbacks.at(index);
  const auto& [name, order, op] = Entries()[index];
  std::unordered_map<std::string, std::string> in_place;
  for (const Input& input : op.inputs) {
    if (!input.becomes.empty()) in_place[input.name] = input.becomes;
  }
  paddle::OpMetaInfoBuilder(std::move(full_name), order)
      .Inputs(PaddleInputNames(declared))
      .Outputs(std::vector(declared.outputs))
      .Attrs(Declare(op.attrs))
      .SetInplaceMap(std::move(in_place))
      .SetKernelFn(callbacks.kernel)
      .SetInferShapeFn(callbacks.infer_shapes)
      .SetInferDtypeFn(callbacks.infer_dtypes);
}

}  // namespace

void RegisterWithPaddle(const std::string& name, int order, const Op& op, const Op& declared) {
  Entries().push_back({name, order, op});
  Describe(std::string(kOpPrefix) + name, Entries().size() - 1, declared);
}

std::vector<std::string> AddFastDeployNames() {
  std::vector<std::string> added;
  for (const std::string name : {"winx_unzip", "moe_expert_ffn_wint2"}) {
    if (PaddleTable().count("static_op_" + name)) continue;
    added.push_back("static_op_" + name);
    for (size_t i = 0; i < Entries().size(); ++i) {
      if (Entries()[i].name == name) Describe(added.back(), i, Entries()[i].op);
    }
  }
  return added;
}

extern "C" void paddle_ext_add_fastdeploy_names() { AddFastDeployNames(); }

void Withhold() {
  for (const std::string& name : OpNames()) {
    Withheld().insert(PaddleTable().extract(std::string(kOpPrefix) + name));
  }
}

void Release(const std::vector<std::string>& names, const std::function<void()>& load) {
  // Paddle would warn of each op that it has already loaded.
  struct SetAside {
    Table others = std::exchange(PaddleTable(), {});
    ~SetAside() { PaddleTable().merge(others); }
  } aside;
  for (const std::string& name : names) {
    PaddleTable().insert((Withheld().count(name) ? Withheld() : aside.others).extract(name));
  }
  load();
}

const Op* FindOp(std::string_view name) {
  for (const Entry& entry : Entries()) {
    if (entry.order == 0 && entry.name == name) return &entry.op;
  }
  return nullptr;
}

std::vector<std::string> OpNames() {
  std::vector<std::string> names;
  for (const Entry& entry : Entries()) {
    if (entry.order == 0) names.push_back(entry.name);
  }
  return names;
}

std::vector<std::string> PaddleInputNames(const Op& op) {
  std::vector<std::string> names;
  for (const Input& input : op.inputs) {
    names.push_back(input.optional ? paddle::Optional(input.name) : input.name);
  }
  return names;
}

std::vector<std::string> PaddleAttrNames(const Op& op) {
  std::vector<std::string> names = Declare(op.attrs);
  for (std::string& name : names) name.resize(name.find(':'));
  return names;
}

}  // namespace paddle_ext
