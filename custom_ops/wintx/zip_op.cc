// winx_zip, as one op for each format, since their outputs differ.
#include "op/checks.h"
#include "op/register.h"
#include "wintx/zip.h"

namespace paddle_ext::wintx {
namespace {

WintxFormat FormatOf(const Call& call) {
  return call["local_scale"] ? WintxFormat::kInt2 : WintxFormat::kInt25;
}

void InferShapes(Call& call) {
  const Arg& weight = call["weight"];
  if (weight.rank() != 2) CheckRank(weight, 3, "[B, K, N]; or 2-D for one matrix");
  const int64_t k = weight.shape.end()[-2];
  if (k > 0 && k % kWintxGroup != 0) {
    Refuse("weight has shape ", weight.shape, "; its K must be a multiple of 64");
  }
  CheckShape(call["importance"], {k}, "one for each row of weight");
  Shape shape = weight.shape;
  shape.end()[-2] = Scaled(k, PackedRowsPerGroup(FormatOf(call)), kWintxGroup);
  call.SetShape("zipped_weight", shape);
  shape.end()[-2] = Scaled(k, 1, 2 * kWintxGroup);
  call.SetShape("local_scale", shape);
  shape.erase(shape.end() - 2);
  for (const char* name : {"code_scale", "code_zp", "super_scale"}) call.SetShape(name, shape);
}

void InferDtypes(Call& call) {
  CheckDtype(call["weight"], kHalfTypes);
  CheckDtype(call["importance"], {Dtype::kFloat32});
  call.SetDtype("zipped_weight",
                FormatOf(call) == WintxFormat::kInt2 ? Dtype::kUInt8 : Dtype::kInt16);
  call.SetDtype("local_scale", Dtype::kUInt8);
  call.SetDtype("code_scale", Dtype::kFloat32);
  call.SetDtype("code_zp", Dtype::kFloat32);
  call.SetDtype("super_scale", call["weight"].dtype);
}

void Run(const Call& call) {
  const Arg& weight = call["weight"];
  call.Execute(WinxZip{FormatOf(call), weight.dtype, weight.Count(0, weight.rank() - 2),
                       weight.shape.end()[-2] / kWintxGroup, weight.shape.back(), weight.data,
                       static_cast<const float*>(call["importance"].data),
                       call["zipped_weight"].data, static_cast<uint8_t*>(call["local_scale"].data),
                       static_cast<float*>(call["code_scale"].data),
                       static_cast<float*>(call["code_zp"].data), call["super_scale"].data});
}

const std::vector<Input> kInputs = {{"weight"}, Optional("importance")};
constexpr Steps kSteps{InferShapes, InferDtypes, Run};

const Op kZipInt2{"winx_zip_int2",
                  kInputs,
                  {"zipped_weight", "local_scale", "code_scale", "code_zp", "super_scale"},
                  {},
                  kSteps};
const Op kZipInt25{"winx_zip_int25", kInputs, {"zipped_weight", "super_scale"}, {}, kSteps};

const bool kRegistered[] = {Register<kZipInt2>(), Register<kZipInt25>()};

}  // namespace
}  // namespace paddle_ext::wintx
