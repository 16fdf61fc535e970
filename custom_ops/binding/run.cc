#include "binding/run.h"

#include <algorithm>
#include <optional>

#include "binding/checks.h"
#include "binding/cuda_device.h"
#include "binding/memory.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {
namespace {

using phi::DataType;

// In the order of Dtype.
constexpr DataType kPaddleTypes[] = {DataType::FLOAT16, DataType::BFLOAT16,  DataType::FLOAT32,
                                     DataType::FLOAT64, DataType::UINT8,     DataType::INT8,
                                     DataType::INT16,   DataType::INT32,     DataType::INT64,
                                     DataType::BOOL,    DataType::COMPLEX64, DataType::COMPLEX128};

// The address of tensors that are present and hold nothing.
alignas(kVectorBytes) char no_data[1];

class CpuDevice : public Device {
 public:
  const Gpu* gpu() const override { return nullptr; }
  void Submit(const Choice&, const std::function<Status(const Queue&)>&) override {}
  void Fill(void* data, int byte, int64_t bytes) override { memset(data, byte, bytes); }
  void Copy(void* to, const void* from, int64_t bytes) override { memcpy(to, from, bytes); }
};

class Explainer : public Device {
 public:
  explicit Explainer(const Gpu& gpu) : gpu_(gpu) {}
  const Gpu* gpu() const override { return &gpu_; }
  void Submit(const Choice& choice, const std::function<Status(const Queue&)>&) override {
    chosen.push_back(choice);
  }
  void Fill(void*, int, int64_t) override {}
  void Copy(void*, const void*, int64_t) override {}

  std::vector<Choice> chosen;

 private:
  Gpu gpu_;
};

void Describe(const paddle::Tensor& tensor, Arg& arg) {
  if (!IsDense(tensor)) Refuse(arg.name, " is strided, sparse or distributed; it must be dense");
  arg.shape = tensor.shape();
  arg.dtype = FromPaddle(tensor.dtype());
  if (arg.numel() != 0 && !tensor.initialized()) {
    Refuse(arg.name, " has no memory; it must be an initialized tensor");
  }
  arg.data = arg.numel() == 0 ? no_data : const_cast<void*>(tensor.data());
}

// An empty tensor may never have been allocated, and Paddle can only be asked by trying.
bool HasPlace(const paddle::Tensor& tensor) try {
  return tensor.place().GetType() != phi::AllocationType::UNDEFINED;
} catch (const std::exception&) {
  return false;
}

// The one place that all inputs share.
phi::Place CommonPlace(const std::vector<const paddle::Tensor*>& inputs, const Call& call) {
  std::optional<size_t> first;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i] || !HasPlace(*inputs[i])) continue;
    const phi::Place& place = inputs[i]->place();
    if (!inputs[i]->is_cpu() && !inputs[i]->is_gpu()) {
      Refuse(call.inputs[i].name, " is on ", place, "; it must be on the CPU or a CUDA GPU");
    }
    if (!first) first = i;
    if (place != inputs[*first]->place()) {
      Refuse(call.inputs[i].name, " is on ", place, "; it must be on ", inputs[*first]->place(),
             ", as ", call.inputs[*first].name, " is");
    }
  }
  return first ? inputs[*first]->place() : phi::CPUPlace();
}

// Copies and repoints the inputs that start inside a vector. No GPU kernel then needs a variant for
// them, and the CPU's BLAS, whose order of sums depends on addresses, gives the same bits.
std::vector<paddle::Tensor> AlignInputs(Call& call, const phi::Place& place) {
  std::vector<paddle::Tensor> copies;
  for (Arg& arg : call.inputs) {
    if (reinterpret_cast<uintptr_t>(arg.data) % kVectorBytes == 0) continue;
    void* copy =
        copies.emplace_back(Allocate({arg.bytes()}, DataType::UINT8, place, *call.device)).data();
    call.device->Copy(copy, arg.data, arg.bytes());
    arg.data = copy;
  }
  return copies;
}

}  // namespace

void Infer(const Op& op, Call& call) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (!call.inputs[i] && !op.inputs[i].optional) {
      Refuse(op.inputs[i].name, " is None; it must be a tensor");
    }
  }
  for (const Arg& input : call.inputs) CheckCountable(input);
  op.steps.infer_dtypes(call);
  op.steps.infer_shapes(call);
  for (const Arg& output : call.outputs) CheckCountable(output);
}

Dtype FromPaddle(DataType dtype) {
  const auto found = std::find(std::begin(kPaddleTypes), std::end(kPaddleTypes), dtype);
  return static_cast<Dtype>(found - kPaddleTypes);  // One past the end is kOther.
}

// Only a bad call has an output of no known dtype. It gets one, so that a graph can hold the op
// until its kernel says what is wrong.
DataType ToPaddle(Dtype dtype) {
  return dtype == Dtype::kOther ? DataType::FLOAT32 : kPaddleTypes[static_cast<int>(dtype)];
}

Call BlankCall(const Op& op) {
  Call call;
  call.inputs.reserve(op.inputs.size());
  call.outputs.reserve(op.outputs.size());
  call.attrs.reserve(op.attrs.size());
  for (const Input& input : op.inputs) call.inputs.push_back({input.name, true});
  for (const std::string& output : op.outputs) call.outputs.push_back({output, true});
  return call;
}

bool IsDense(const paddle::Tensor& tensor) {
  if (!tensor.is_dense_tensor()) return false;
  if (tensor.numel() <= 1) return true;
  const common::DDim &sizes = tensor.dims(), &strides = tensor.strides();
  if (strides.size() != sizes.size()) return true;  // Strides were never set.
  int64_t dense_stride = 1;
  for (int axis = sizes.size() - 1; axis >= 0; dense_stride *= sizes[axis--]) {
    if (sizes[axis] != 1 && strides[axis] != dense_stride) return false;
  }
  return true;
}

std::vector<paddle::Tensor> Run(const Op& op, const std::vector<const paddle::Tensor*>& inputs,
                                Call& call) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs[i].present = inputs[i] != nullptr;
    if (inputs[i]) Describe(*inputs[i], call.inputs[i]);
  }
  Infer(op, call);

  const phi::Place place = CommonPlace(inputs, call);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!op.inputs[i].becomes.empty()) CheckUnshared(call.inputs[i], call);
  }
  CpuDevice cpu;
  std::unique_ptr<Device> gpu;
  if (place.GetType() == phi::AllocationType::GPU) gpu = OpenCudaDevice(place);
  call.device = gpu ? gpu.get() : &cpu;
  const std::vector<paddle::Tensor> copies = AlignInputs(call, place);

  std::vector<paddle::Tensor> outputs;
  outputs.reserve(call.outputs.size());
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    Arg& arg = call.outputs[i];
    const int input = op.InPlaceOf(i);
    outputs.push_back(input < 0 ? Allocate(arg.shape, ToPaddle(arg.dtype), place, *call.device)
                                : *inputs[input]);
    arg.data = input < 0 ? outputs[i].data() : call.inputs[input].data;
  }
  op.steps.run(call);
  for (size_t i = 0; i < outputs.size(); ++i) {  // An input may have been moved, to align it.
    const Arg& arg = call.outputs[i];
    if (op.InPlaceOf(i) < 0 || arg.numel() == 0 || arg.data == outputs[i].data()) continue;
    call.device->Copy(outputs[i].data(), arg.data, arg.bytes());
  }
  return outputs;
}

std::vector<Choice> Explain(const Op& op, Call& call, const Gpu& gpu) {
  if (gpu.arch < 80 || gpu.sm_count < 1 || gpu.sm_count > 4096 || gpu.shared_bytes < 48 << 10) {
    Refuse("gpu is ", Shape{gpu.arch, gpu.sm_count, gpu.shared_bytes},
           "; it must be sm_80 or newer, with 1 to 4096 SMs and 48 KiB or more of shared memory");
  }
  Infer(op, call);
  for (const Arg& arg : call.inputs) {
    if (arg.numel() < 0) Refuse(arg.name, " has shape ", arg.shape, "; its sizes must be known");
  }
  for (auto* args : {&call.inputs, &call.outputs}) {
    for (Arg& arg : *args) arg.data = arg ? no_data : nullptr;
  }
  Explainer explainer(gpu);
  call.device = &explainer;
  op.steps.run(call);
  return explainer.chosen;
}

}  // namespace paddle_ext
