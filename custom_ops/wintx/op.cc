// winx_unzip; and wintx_linear, its layers and their gradients.
#include "layers/lora_op.h"
#include "wintx/wintx.h"

namespace paddle_ext::wintx {
namespace {

WintxFormat CheckFormat(const Call& call) {
  return static_cast<WintxFormat>(
      CheckOption(call, "quant_method", {"weight_only_int2", "weight_only_int2.5"}));
}

// `sizes` behind the batch axis of zipped_weight, if it has one.
Shape Batched(const Arg& zipped, Shape sizes) {
  if (zipped.rank() == 3) sizes.insert(sizes.begin(), zipped.shape[0]);
  return sizes;
}

// Returns WintxWeight::nibble_stride.
int64_t CheckLocalScale(const Arg& local, const Arg& zipped, int64_t groups) {
  const int64_t columns = zipped.shape.back(), batch = zipped.Count(0, zipped.rank() - 2);
  const Shape restarting = Batched(zipped, {Scaled(groups, 1, 2), columns});
  if (Matches(local.shape, restarting)) return RoundUp(groups, 2);
  const Shape flat{groups < 0 ? kUnknown : Scaled(batch, groups, 2), columns};
  if (Matches(local.shape, flat)) return groups;
  Refuse("local_scale has shape ", local.shape, "; it must be ", restarting, " or ", flat,
         " (a nibble for each group of 64 rows)");
}

// Returns the shape of the decoded weight.
Shape CheckShapes(const Call& call) {
  const WintxFormat format = CheckFormat(call);
  const Arg& zipped = call["zipped_weight"];
  if (zipped.rank() != 2) CheckRank(zipped, 3, "[B, K', N]; or 2-D for one matrix");
  const int64_t packed_rows = zipped.shape.end()[-2], columns = zipped.shape.back();
  const int per_group = PackedRowsPerGroup(format);
  if (packed_rows > 0 && packed_rows % per_group != 0) {
    Refuse("zipped_weight has shape ", zipped.shape, "; its rows must be a multiple of ", per_group,
           " (a group of 64 weights)");
  }
  const int64_t groups = Scaled(packed_rows, 1, per_group);

  const Shape per_column = Batched(zipped, {columns});
  CheckShape(call["super_scale"], per_column, "one for each column");
  if (format == WintxFormat::kInt2) {
    CheckShape(call["code_scale"], per_column, "one for each column");
    CheckShape(call["code_zp"], per_column, "one for each column");
    if (call["local_scale"]) CheckLocalScale(call["local_scale"], zipped, groups);
  }
  return Batched(zipped, {Scaled(groups, kWintxGroup), columns});
}

// Returns super_scale, whose dtype the weight decodes to.
const Arg& CheckDtypes(const Call& call) {
  const auto require = [&](const char* name, std::initializer_list<Dtype> dtypes) {
    if (!call[name]) {
      Refuse(name, " is None; it must be a tensor for ", call.attr<std::string>("quant_method"));
    }
    CheckDtype(call[name], dtypes);
  };
  if (CheckFormat(call) == WintxFormat::kInt2) {
    require("zipped_weight", {Dtype::kUInt8});
    require("local_scale", {Dtype::kUInt8});
    require("code_scale", {Dtype::kFloat32});
    require("code_zp", {Dtype::kFloat32});
  } else {
    require("zipped_weight", {Dtype::kInt16});
  }
  require("super_scale", kHalfTypes);
  return call["super_scale"];
}

WintxWeight WeightOf(const Call& call) {
  const Arg &zipped = call["zipped_weight"], &local = call["local_scale"],
            &super = call["super_scale"];
  const WintxFormat format = CheckFormat(call);
  const int64_t groups = zipped.shape.end()[-2] / PackedRowsPerGroup(format);
  return {format,
          super.dtype,
          zipped.Count(0, zipped.rank() - 2),
          groups,
          zipped.shape.back(),
          format == WintxFormat::kInt2 ? CheckLocalScale(local, zipped, groups) : 0,
          zipped.data,
          static_cast<const uint8_t*>(local.data),
          static_cast<const float*>(call["code_scale"].data),
          static_cast<const float*>(call["code_zp"].data),
          super.data};
}

constexpr Steps kUnzipSteps{[](Call& call) { call.SetShape("weight", CheckShapes(call)); },
                            [](Call& call) { call.SetDtype("weight", CheckDtypes(call).dtype); },
                            [](const Call& call) {
                              const Arg& out = call["weight"];
                              if (out.numel() > 0)
                                call.Execute(WinxUnzip{WeightOf(call), out.data});
                            }};

struct LinearWeight {
  static quantized_gemm::WeightSizes CheckShapes(const Call& call) {
    const Arg& zipped = call["zipped_weight"];
    const Shape weight = wintx::CheckShapes(call);
    if (zipped.rank() == 3) CheckShape(zipped, {1, zipped.shape[1], weight[2]}, "one matrix");
    return {weight.end()[-2], weight.back()};
  }

  static const Arg& CheckDtypes(const Call& call) { return wintx::CheckDtypes(call); }

  template <typename Body>
  static void Visit(const Call& call, Body body) {
    const PlainLayout weight{WeightOf(call)};
    weight.format == WintxFormat::kInt2 ? body(Int2{weight}) : body(Int25{weight});
  }

  template <typename Kernel>
  static void ExecuteGrad(const Call& call, const Kernel& kernel) {
    call.Execute(kernel);
  }
};

// The same tensors in the experts' layout.
struct InterleavedWeight : LinearWeight {
  template <typename Body>
  static void Visit(const Call& call, Body body) {
    body(InterleavedInt2{WeightOf(call)});
  }
};

using Linear = quantized_gemm::LinearSteps<LinearWeight>;
constexpr Steps kLoraSteps = layers::kLoraSteps<Linear::kForward, Linear::kWeight>;

// The names of the weight's five tensors, followed by others.
std::vector<std::string> WeightAnd(std::vector<std::string> names = {}) {
  names.insert(names.begin(),
               {"zipped_weight", "local_scale", "code_scale", "code_zp", "super_scale"});
  return names;
}

// The same tensors as inputs, between others. Upstream declares all but the first optional.
std::vector<Input> Inputs(std::vector<Input> inputs, const std::vector<Input>& after) {
  for (const std::string& name : WeightAnd()) inputs.push_back({name, name != "zipped_weight"});
  inputs.insert(inputs.end(), after.begin(), after.end());
  return inputs;
}

const std::vector<Attr> kAttrs = {{"quant_method", AttrType::kString}};

const Op kUnzip{"winx_unzip", Inputs({}, {}), {"weight"}, kAttrs, kUnzipSteps};
const Op kLinear{
    "wintx_linear", Inputs({{"x"}}, {Optional("bias")}), {"out"}, kAttrs, Linear::kForward};
const Op kLayer{
    "wintx_layer", kLinear.inputs, {"out"}, quantized_gemm::WithFeatures(kAttrs), Linear::kForward};
const Op kLoraLayer = layers::WithAdapter("wintx_lora_layer", kLayer, kLoraSteps);
const Op kGrad{"wintx_linear_backward", Inputs({{"x"}}, {{"out_grad"}}), {}, kAttrs, Linear::kGrad};

const bool kRegistered[] = {
    Register<kUnzip>(),
    RegisterDifferentiable<kLinear>({{"x", WeightAnd()}, {"bias", WeightAnd()}}, {{"out_grad"}},
                                    Linear::kGrad),
    RegisterDifferentiable<kLayer>({{"x", WeightAnd()}, {"bias", WeightAnd({"bias"})}},
                                   {{"out_grad"}}, Linear::kGrad),
    layers::RegisterPacked<kLoraLayer>(WeightAnd()), RegisterCallableGrad<kGrad>({"x"}),
    layers::AddFamily({{"weight_only_int2", "weight_only_int2.5"},
                       {"weight_only_int2"},
                       "quant_method",
                       WeightAnd(),
                       Linear::kWeight,
                       kLayer}),
    // The layout of FastDeploy's int2 experts.
    layers::AddFamily({{},
                       {"interleaved_int2"},
                       "quant_method",
                       WeightAnd(),
                       quantized_gemm::LinearSteps<InterleavedWeight>::kWeight,
                       kLayer,
                       "weight_only_int2"})};

}  // namespace
}  // namespace paddle_ext::wintx
