// winx_unzip.
#include "binding/checks.h"
#include "wintx/wintx.h"

namespace paddle_ext {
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

void InferShapes(Call& call) {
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
  call.SetShape("weight", Batched(zipped, {Scaled(groups, kWintxGroup), columns}));

  const Shape per_column = Batched(zipped, {columns});
  CheckShape(call["super_scale"], per_column, "one for each column");
  if (format != WintxFormat::kInt2) return;
  CheckShape(call["code_scale"], per_column, "one for each column");
  CheckShape(call["code_zp"], per_column, "one for each column");
  if (call["local_scale"]) CheckLocalScale(call["local_scale"], zipped, groups);
}

void InferDtypes(Call& call) {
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
  call.SetDtype("weight", call["super_scale"].dtype);
}

void Run(const Call& call) {
  const Arg &zipped = call["zipped_weight"], &local = call["local_scale"], &out = call["weight"];
  if (out.numel() == 0) return;
  const WintxFormat format = CheckFormat(call);
  const int64_t groups = out.shape.end()[-2] / kWintxGroup;
  call.Execute(WinxUnzip{
      {format, out.dtype, out.Count(0, out.rank() - 2), groups, out.shape.back(),
       format == WintxFormat::kInt2 ? CheckLocalScale(local, zipped, groups) : 0, zipped.data,
       static_cast<const uint8_t*>(local.data), static_cast<const float*>(call["code_scale"].data),
       static_cast<const float*>(call["code_zp"].data), call["super_scale"].data},
      out.data});
}

const bool kRegistered = Register({"winx_unzip",
                                   {{"zipped_weight"},
                                    Optional("local_scale"),
                                    Optional("code_scale"),
                                    Optional("code_zp"),
                                    Optional("super_scale")},
                                   {"weight"},
                                   {{"quant_method", AttrType::kString}},
                                   {InferShapes, InferDtypes, Run}});

}  // namespace
}  // namespace paddle_ext
