#include "binding/paddle_table.h"

#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_ext {
namespace {

constexpr char kFastDeployPrefix[] = "static_op_";

// Ops move between tables as nodes, which keeps Paddle's pointers to them valid. No table is ever
// destroyed, because the size of an OpMetaInfo depends on how Paddle was built.
using Table = std::unordered_map<std::string, std::vector<paddle::OpMetaInfo>>;
static_assert(sizeof(Table) == sizeof(paddle::OpMetaInfoMap), "an OpMetaInfoMap is one Table");

Table& PaddleTable() { return const_cast<Table&>(paddle::OpMetaInfoMap::Instance().GetMap()); }

Table& Withheld() {
  static Table& table = *new Table;
  return table;
}

// The ops that this thread is handing to Paddle's loader, or null.
thread_local Table* releasing = nullptr;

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

void Describe(std::string full_name, const Entry& entry) {
  std::unordered_map<std::string, std::string> in_place;
  for (const Input& input : entry.op.inputs) {
    if (!input.becomes.empty()) in_place[input.name] = input.becomes;
  }
  paddle::OpMetaInfoBuilder(std::move(full_name), entry.order)
      .Inputs(PaddleInputNames(entry.declared))
      .Outputs(std::vector(entry.declared.outputs))
      .Attrs(Declare(entry.op.attrs))
      .SetInplaceMap(std::move(in_place))
      .SetKernelFn(entry.slot.kernel)
      .SetInferShapeFn(entry.slot.infer_shapes)
      .SetInferDtypeFn(entry.slot.infer_dtypes);
}

void DescribeAllOrders(const std::string& full_name) {
  for (const Entry& entry : Entries()) {
    if (full_name == std::string(kOpPrefix) + entry.name ||
        full_name == kFastDeployPrefix + entry.name) {
      Describe(full_name, entry);
    }
  }
}

}  // namespace

void DeclareToPaddle(const Entry& entry) { Describe(std::string(kOpPrefix) + entry.name, entry); }

std::vector<std::string> AddFastDeployNames() {
  std::vector<std::string> added;
  for (const std::string name : {"winx_unzip", "moe_expert_ffn_wint2"}) {
    if (PaddleTable().count(kFastDeployPrefix + name)) continue;
    added.push_back(kFastDeployPrefix + name);
    DescribeAllOrders(added.back());
  }
  return added;
}

extern "C" void paddle_ext_add_fastdeploy_names() { AddFastDeployNames(); }

// Paddle's loader looks this symbol up in the library that it is given, and registers every op of
// the result. Answering with only the new ops keeps it from warning of those that it has already.
extern "C" paddle::OpMetaInfoMap& PD_GetOpMetaInfoMap() {
  return reinterpret_cast<paddle::OpMetaInfoMap&>(releasing ? *releasing : PaddleTable());
}

void Withhold() {
  for (const std::string& name : OpNames()) {
    Withheld().insert(PaddleTable().extract(std::string(kOpPrefix) + name));
  }
}

// The loader reads each op both from the table that we show it and from Paddle's own. We may not
// copy an OpMetaInfo, so the first table gets the op's old description, and Paddle's gets a new
// one.
void Release(const std::vector<std::string>& names, const std::function<void()>& load) {
  struct Reset {
    ~Reset() { releasing = nullptr; }
  } reset;
  releasing = new Table;
  for (const std::string& name : names) {
    releasing->insert((Withheld().count(name) ? Withheld() : PaddleTable()).extract(name));
    DescribeAllOrders(name);
  }
  load();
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
