#include "binding/custom_op.h"

#include <forward_list>
#include <optional>

#include "binding/cuda_device.h"
#include "binding/tensors.h"
#include "op/checks.h"
#include "op/launch.h"

namespace paddle_ext {
namespace {

using Tensors = std::vector<const paddle::Tensor*>;

// An empty tensor may never have been allocated, and then asking for its place throws.
phi::Place PlaceOf(const paddle::Tensor* tensor) try {
  return tensor ? tensor->place() : phi::Place();
} catch (const std::exception&) {
  return {};
}

// The GPU that a call runs on, or none for the CPU. The rule is that of Paddle's built-in ops: one
// input on a GPU, or in pinned memory as a DataLoader's batch is, takes the call to a GPU.
std::optional<int> ChooseGpu(const Tensors& inputs, const Call& call) {
  std::optional<size_t> first_on_gpu;
  bool pinned = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const phi::Place place = PlaceOf(inputs[i]);
    switch (place.GetType()) {
      case phi::AllocationType::GPU:
        if (!first_on_gpu) first_on_gpu = i;
        if (place == inputs[*first_on_gpu]->place()) break;
        Refuse(call.inputs[i].name, " is on ", place, "; it must be on ",
               inputs[*first_on_gpu]->place(), ", as ", call.inputs[*first_on_gpu].name, " is");
      case phi::AllocationType::GPUPINNED:
        pinned = true;
        break;
      case phi::AllocationType::CPU:
      case phi::AllocationType::UNDEFINED:
        break;
      default:
        Refuse(call.inputs[i].name, " is on ", place, "; it must be on the CPU or a CUDA GPU");
    }
  }
  if (first_on_gpu) return inputs[*first_on_gpu]->place().GetDeviceId();
  return pinned ? std::optional(CurrentGpu()) : std::nullopt;
}

// The spare input whose memory an output can take; or null.
const paddle::Tensor* Inheritance(const Op& op, const Tensors& inputs, const Call& call,
                                  const Arg& output) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Arg& input = call.inputs[i];
    if (input.is_spare && op.inputs[i].heir == output.name && input.shape == output.shape &&
        input.dtype == output.dtype) {
      return inputs[i];
    }
  }
  return nullptr;
}

std::vector<paddle::Tensor> RunOn(PaddleDevice& device, const Op& op, const Tensors& inputs,
                                  Call& call) {
  call.device = &device;
  std::vector<paddle::Tensor> outputs(call.outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Arg& input = call.inputs[i];
    input.is_spare = op.inputs[i].is_expendable && input && input.numel() > 0 &&
                     !input.off_device && OwnsItsMemory(*inputs[i]);
  }
  CheckAndLaunch(op, call, [&](size_t i) {
    const Arg& output = call.outputs[i];
    const paddle::Tensor* inherited = Inheritance(op, inputs, call, output);
    outputs[i] = inherited ? *inherited : device.NewTensor(output.shape, ToPaddle(output.dtype));
    return outputs[i].data();
  });
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const int input = op.InPlaceOf(i); input >= 0) outputs[i] = *inputs[input];
  }
  return outputs;
}

// Points `inputs` at row-major copies of those that come from oneDNN.
//
// In a channels-last program, some of oneDNN's results have their channels on axis 1 and others
// have them last, and Paddle does not record which (see paddle_ext/_runtime/predictor.py).
void ReplaceOneDnnInputs(const Op& op, Tensors& inputs, Call& call,
                         std::forward_list<paddle::Tensor>& copies) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i] || !HasOneDnnLayout(*inputs[i]) || inputs[i]->numel() == 0) continue;
    if (!op.inputs[i].becomes.empty()) {
      Refuse(op.inputs[i].name, " is in oneDNN's layout; it must be row-major to change in place");
    }
    if (call.inputs[i].rank() >= 3 && ProgramHasChannelsLast()) {
      Refuse(op.inputs[i].name,
             " comes from oneDNN in a channels-last program, where Paddle loses ",
             "the order of its axes; call paddle_ext.load() before making the Config, or turn ",
             "oneDNN off with Config.disable_onednn()");
    }
    inputs[i] = &copies.emplace_front(ToRowMajor(*inputs[i]));
    Describe(*inputs[i], call.inputs[i]);
  }
}

}  // namespace

std::vector<paddle::Tensor> RunCustomOp(const Op& op, Tensors inputs, Call& call) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs[i].present = inputs[i] != nullptr;
    if (inputs[i]) Describe(*inputs[i], call.inputs[i]);
  }
  std::forward_list<paddle::Tensor> copies;
  ReplaceOneDnnInputs(op, inputs, call, copies);
  const std::optional<int> gpu = ChooseGpu(inputs, call);
  if (!gpu) {
    CpuDevice cpu;
    return RunOn(cpu, op, inputs, call);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs[i].off_device = inputs[i] && call.inputs[i].numel() > 0 && !inputs[i]->is_gpu();
  }
  const GpuGuard guard(*gpu);  // This must come first: Paddle gives the current GPU's stream.
  return RunOn(*OpenCudaDevice(*gpu, CurrentStream()), op, inputs, call);
}

}  // namespace paddle_ext
