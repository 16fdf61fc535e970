// weight_only_linear, its layers and their gradients, and the conversions to and from the packed
// weight.
#include "layers/lora_op.h"
#include "weight_only/fp8_grad.h"
#include "weight_only/weight_only.h"

namespace paddle_ext::weight_only {
namespace {

int CheckBits(const Call& call) {
  return 8 >> (call.has_attr("algo")
                   ? CheckOption(call, "algo", {"weight_only_int8", "weight_only_int4"})
                   : CheckOption(call, "weight_dtype", {"int8", "int4"}));
}

int CheckGroupSize(const Call& call) {
  const int size = call.attr<int>("group_size");
  if (size != -1 && size != 32 && size != 64 && size != 128) {
    Refuse("group_size is ", size, "; it must be -1, 32, 64 or 128");
  }
  return size;
}

// Returns whether the weight has the layout of arch 70. All others share one; 0 stands for any.
bool CheckArch(const Call& call) {
  const int arch = call.attr_or("arch", 0);
  for (const int known : {0, 70, 75, 80, 86, 87, 88, 89, 90, 92, 100, 101, 103, 110, 120, 121}) {
    if (arch == known) return arch == 70;
  }
  Refuse("arch is ", arch,
         "; it must be None, or a GPU architecture from 75 to 121 (or 70, to quantize)");
}

using Sizes = quantized_gemm::WeightSizes;

Sizes CheckPackable(const Arg& arg, Sizes sizes) {
  if ((sizes.k > 0 && sizes.k % kTileDepth != 0) || (sizes.n > 0 && sizes.n % 16 != 0)) {
    Refuse(arg.name, " has shape ", arg.shape, ", so K = ", sizes.k, " and N = ", sizes.n,
           "; the packed layout needs K to be a multiple of 64 and N of 16");
  }
  return sizes;
}

Sizes CheckPacked(const Call& call, const Arg& weight) {
  const int bits = CheckBits(call);
  CheckRank(weight, 2, bits == 8 ? "[N, K]" : "[N / 2, K]");
  return CheckPackable(weight, {weight.shape[1], Scaled(weight.shape[0], 8 / bits)});
}

Shape ScaleShape(const Call& call, Sizes sizes) {
  const int group_size = CheckGroupSize(call);
  return group_size < 0 ? Shape{sizes.n} : Shape{Scaled(sizes.k, 1, group_size), sizes.n};
}

Sizes CheckWeight(const Call& call, const Arg& weight, const Arg& scale) {
  const Sizes sizes = CheckPacked(call, weight);
  const Shape needed = ScaleShape(call, sizes);
  for (const Arg* arg : {&scale, &call["zero_point"]}) {
    CheckShape(*arg, needed, needed.size() == 1 ? "[N]" : "[ceil(K / group_size), N]");
  }
  return sizes;
}

PackedWeight WeightOf(const Call& call, const Arg& weight, const Arg& scale) {
  const auto [k, n] = CheckPacked(call, weight);
  return {scale.dtype,
          CheckBits(call),
          call.attr_or("group_size", -1),
          false,
          k,
          n,
          static_cast<uint8_t*>(weight.data),
          scale.data,
          1,
          static_cast<const int8_t*>(call["zero_point"].data)};
}

struct LinearWeight {
  static Sizes CheckShapes(const Call& call) {
    if (CheckArch(call)) {
      Refuse(
          "arch is 70; it must be 75 or newer. paddle_ext.quant.convert_arch70 repacks the weight");
    }
    return CheckWeight(call, call["weight"], call["weight_scale"]);
  }

  static const Arg& CheckDtypes(const Call& call) {
    CheckDtype(call["weight"], {Dtype::kInt8});
    CheckDtype(call["zero_point"], {Dtype::kInt8});
    return call["weight_scale"];
  }

  template <typename Body>
  static void Visit(const Call& call, Body body) {
    const PackedWeight weight = WeightOf(call, call["weight"], call["weight_scale"]);
    if (!weight.zero_point) return VisitFormat(weight, body);
    weight.bits == 8 ? body(Asymmetric<8>{{weight}}) : body(Asymmetric<4>{{weight}});
  }

  // The CPU always rounds to fp8 when asked, and a GPU only where that is faster.
  template <typename Kernel>
  static void ExecuteGrad(const Call& call, const Kernel& kernel) {
    const LowRank& update = kernel.epilogue.update;
    const bool onto_out = kernel.epilogue.onto_out;
    const Fp8Grad fp8{kernel.weight, kernel.m, kernel.in, kernel.out, onto_out || update.rank > 0};
    const Gpu* gpu = call.device->gpu();
    const bool is_asked =
        call.attr_or("fp8_grad", false) && !kernel.weight.zero_point && !kernel.scheduler.groups;
    if (!is_asked || kernel.depth == 0 || (gpu && !fp8.IsFasterOn(*gpu))) {
      return call.Execute(kernel);
    }
    if (update.rank > 0) {  // It goes first, because the long GEMM can hide its reads of `out`.
      Gemm gemm = update.Into(kernel.dtype, kernel.m, kernel.width, kernel.out);
      gemm.accumulate = onto_out;
      call.Execute(gemm);
    }
    call.Execute(fp8);
  }
};

constexpr Steps kQuantizeSteps{
    [](Call& call) {
      const Arg& x = call["x"];
      CheckArch(call);
      CheckRank(x, 2, "[K, N]");
      const Sizes sizes = CheckPackable(x, {x.shape[0], x.shape[1]});
      call.SetShape("out", {Scaled(sizes.n, CheckBits(call), 8), sizes.k});
      call.SetShape("scale", ScaleShape(call, sizes));
    },
    [](Call& call) {
      CheckDtype(call["x"], kHalfTypes);
      call.SetDtype("out", Dtype::kInt8);
      call.SetDtype("scale", call["x"].dtype);
    },
    [](const Call& call) {
      call.Execute(WeightQuantize{call["x"].data, WeightOf(call, call["out"], call["scale"]),
                                  CheckArch(call)});
    }};

constexpr Steps kDequantizeSteps{
    [](Call& call) {
      const auto [k, n] = CheckWeight(call, call["x"], call["scale"]);
      call.SetShape("out", {k, n});
    },
    [](Call& call) {
      CheckDtype(call["x"], {Dtype::kInt8});
      CheckDtype(call["scale"], kHalfTypes);
      CheckDtype(call["zero_point"], {Dtype::kInt8});
      call.SetDtype("out", call["scale"].dtype);
    },
    [](const Call& call) {
      call.Execute(WeightDequantize{WeightOf(call, call["x"], call["scale"]), call["out"].data});
    }};

constexpr Steps kConvertSteps{
    [](Call& call) {
      CheckPacked(call, call["x"]);
      call.SetShape("out", call["x"].shape);
    },
    [](Call& call) {
      CheckDtype(call["x"], {Dtype::kInt8});
      call.SetDtype("out", Dtype::kInt8);
    },
    [](const Call& call) {
      call.Execute(ConvertArch70{static_cast<const uint8_t*>(call["x"].data),
                                 WeightOf(call, call["out"], Arg{})});
    }};

using Linear = quantized_gemm::LinearSteps<LinearWeight>;
constexpr Steps kLoraSteps = layers::kLoraSteps<Linear::kForward, Linear::kWeight>;

const Attr kAlgo{"algo", AttrType::kString}, kWeightDtype{"weight_dtype", AttrType::kString},
    kArch{"arch", AttrType::kInt}, kGroupSize{"group_size", AttrType::kInt};
const std::vector<Input> kInputs = {{"x"}, {"weight"}, Optional("bias"), {"weight_scale"}};

const Op kLinear{
    "weight_only_linear", kInputs, {"out"}, {kWeightDtype, kArch, kGroupSize}, Linear::kForward};
const Op kLayer{"weight_only_layer",
                kInputs,
                {"out"},
                quantized_gemm::WithFeatures({kWeightDtype, kGroupSize}),
                Linear::kForward};
const Op kGrad{"weight_only_linear_backward",
               {{"x"}, {"weight"}, Optional("bias"), {"weight_scale"}, {"out_grad"}},
               {},
               kLinear.attrs,
               Linear::kGrad};

// Exported models hold the ops above, so a further attribute needs a new name.
Op WithFp8(std::string name, Op op) {
  op.name = std::move(name);
  op.attrs.push_back({"fp8_grad", AttrType::kBool});
  return op;
}

const Op kFp8Linear = WithFp8("weight_only_linear_fp8", kLinear);
const Op kFp8Layer = WithFp8("weight_only_layer_fp8", kLayer);
const Op kFp8Grad = WithFp8("weight_only_linear_fp8_backward", kGrad);
const Op kLoraLayer = layers::WithAdapter("weight_only_lora_layer", kFp8Layer, kLoraSteps);

const Op kQuantize{
    "weight_quantize", {{"x"}}, {"out", "scale"}, {kAlgo, kArch, kGroupSize}, kQuantizeSteps};
const Op kDequantize{
    "weight_dequantize", {{"x"}, {"scale"}}, {"out"}, {kAlgo, kGroupSize}, kDequantizeSteps};
const Op kConvert{"convert_arch70", {{"x"}}, {"out"}, {kAlgo}, kConvertSteps};

// The zero points follow the scale. These ops have no fp8 gradient.
Op WithZeroPoint(Op op) {
  op.name += "_zero_point";
  op.inputs.insert(op.inputs.begin() + Min(op.inputs.size(), 4), {"zero_point"});
  return op;
}

const Op kZeroPointLinear = WithZeroPoint(kLinear), kZeroPointLayer = WithZeroPoint(kLayer),
         kZeroPointGrad = WithZeroPoint(kGrad), kZeroPointDequantize = WithZeroPoint(kDequantize);
const Op kZeroPointLoraLayer =
    layers::WithAdapter("weight_only_lora_layer_zero_point", kZeroPointLayer, kLoraSteps);

const std::vector<std::string> kWeight = {"weight", "weight_scale"},
                               kAsymmetric = {"weight", "weight_scale", "zero_point"};

const Gradient kLinearGradients[] = {{"x", kWeight}, {"bias", kWeight}};
const Gradient kLayerGradients[] = {{"x", kWeight}, {"bias", {"weight", "bias", "weight_scale"}}};
const Gradient kZeroPointGradients[] = {{"x", kAsymmetric},
                                        {"bias", {"weight", "bias", "weight_scale", "zero_point"}}};

const bool kRegistered[] = {
    RegisterDifferentiable<kLinear>(kLinearGradients, {{"out_grad"}}, Linear::kGrad),
    RegisterDifferentiable<kFp8Linear>(kLinearGradients, {{"out_grad"}}, Linear::kGrad),
    RegisterDifferentiable<kLayer>(kLayerGradients, {{"out_grad"}}, Linear::kGrad),
    RegisterDifferentiable<kFp8Layer>(kLayerGradients, {{"out_grad"}}, Linear::kGrad),
    layers::RegisterPacked<kLoraLayer>(kWeight),
    RegisterCallableGrad<kGrad>({"x"}),
    RegisterCallableGrad<kFp8Grad>({"x"}),
    RegisterDifferentiable<kZeroPointLinear>(kZeroPointGradients, {{"out_grad"}}, Linear::kGrad),
    RegisterDifferentiable<kZeroPointLayer>(kZeroPointGradients, {{"out_grad"}}, Linear::kGrad),
    layers::RegisterPacked<kZeroPointLoraLayer>(kAsymmetric),
    RegisterCallableGrad<kZeroPointGrad>({"x"}),
    Register<kZeroPointDequantize>(),
    Register<kQuantize>(),
    Register<kDequantize>(),
    Register<kConvert>(),
    layers::AddFamily({{"weight_only_int8", "weight_only_int4"},
                       {"weight_only_int8", "weight_only_int4"},
                       "algo",
                       kAsymmetric,
                       Linear::kWeight,
                       kLayer})};

}  // namespace
}  // namespace paddle_ext::weight_only
