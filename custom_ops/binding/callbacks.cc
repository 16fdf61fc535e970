// The three callbacks that Paddle makes for a custom op: its kernel, and the inference of shapes
// and of dtypes.
#include "binding/custom_op.h"
#include "binding/errors.h"
#include "binding/tensors.h"
#include "op/register.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_ext::registration {
namespace {

// Where Paddle cannot do without an optional input, Python passes a bool tensor of nine axes of 1
// in its place (see _runtime/compat/custom_ops.py).
const Shape kStandInShape(9, 1);

bool IsAbsent(const Input& input, const paddle::Tensor& tensor) {
  if (!tensor.defined() || (input.is_expendable && !tensor.initialized())) return true;
  return input.optional && tensor.dtype() == phi::DataType::BOOL && tensor.shape() == kStandInShape;
}

// A double arrives as two values (see Declare in paddle_table.cc).
Call CallWith(const Op& op, const Anys& values) {
  Call call = op.BlankCall();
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

// Paddle 3 ends the process if inference throws while a graph is being built. So a bad call gets
// placeholder outputs here. Its error comes from the kernel, or earlier from Python (see `check` in
// module.cc).
void InferQuietly(void (*infer)(Call&), Call& call) try {
  infer(call);
} catch (const std::invalid_argument&) {
  for (Arg& output : call.outputs) output = {output.name, true, {1}, Dtype::kFloat32};
}

}  // namespace

void RunKernel(const Op& op, paddle::CustomOpKernelContext* context) {
  WithPaddleErrors(op, [&] {
    if (!op.steps.run) {
      throw std::runtime_error("this op has no gradient; second derivatives are not supported");
    }
    std::vector<const paddle::Tensor*> inputs;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const paddle::Tensor& tensor = context->InputAt(context->InputRangeAt(i).first);
      inputs.push_back(IsAbsent(op.inputs[i], tensor) ? nullptr : &tensor);
    }
    Call call = CallWith(op, context->Attrs());
    const std::vector<paddle::Tensor> outputs = RunCustomOp(op, inputs, call);
    for (size_t i = 0; i < outputs.size(); ++i) {
      // Paddle makes no room for the gradient of an absent input.
      const auto [first, end] = context->OutputRangeAt(i);
      if (first == end || op.InPlaceOf(i) >= 0 || !call.outputs[i]) continue;
      paddle::AssignTensorImpl(outputs[i], context->MutableOutputAt(first));
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (call.inputs[i].is_spare) FreeMemory(*inputs[i]);
    }
  });
}

Shapes InferShapes(const Op& op, const Shapes& shapes, const Anys& attrs) {
  return WithPaddleErrors(op, [&] {
    Call call = CallWith(op, attrs);
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      call.inputs[i].shape = shapes.at(i);
      call.inputs[i].present =
          !op.inputs[i].optional || !(shapes[i].empty() || shapes[i] == kStandInShape);
    }
    InferQuietly(op.steps.infer_shapes, call);
    Shapes inferred;
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (op.InPlaceOf(i) < 0) inferred.push_back(call.outputs[i].shape);
    }
    return inferred;
  });
}

Types InferDtypes(const Op& op, const Types& types, const Anys& attrs) {
  return WithPaddleErrors(op, [&] {
    Call call = CallWith(op, attrs);
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      call.inputs[i].dtype = FromPaddle(types.at(i));
      call.inputs[i].present = types[i] != phi::DataType::UNDEFINED &&
                               !(op.inputs[i].optional && types[i] == phi::DataType::BOOL);
    }
    InferQuietly(op.steps.infer_dtypes, call);
    Types inferred;
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (op.InPlaceOf(i) < 0) inferred.push_back(ToPaddle(call.outputs[i].dtype));
    }
    return inferred;
  });
}

}  // namespace paddle_ext::registration
