#include "op/launch.h"

#include "op/checks.h"

namespace paddle_ext {
namespace {

// Lists kernels instead of launching them.
class Explainer : public Device {
 public:
  explicit Explainer(const Gpu& gpu) : gpu_(gpu) {}
  const Gpu* gpu() const override { return &gpu_; }
  void* Scratch(int64_t) override { return EmptyData(); }
  void Submit(const Choice& choice, const std::function<Status(const Queue&)>&) override {
    chosen.push_back(choice);
  }
  void Fill(void*, int, int64_t) override {}
  void Copy(void*, const void*, int64_t) override {}
  bool IsCapturing() const override { return true; }

  std::vector<Choice> chosen;

 private:
  Gpu gpu_;
};

void CheckInPlaceInput(const Arg& arg, const Call& call) {
  CheckUnshared(arg, call);
  if (!arg.off_device) return;
  Refuse(arg.name, " is in host memory; it must be on the GPU, as it changes in place there");
}

// Copies an input that is in host memory, or that does not start on a 16-byte boundary. No GPU
// kernel then needs a case for such an input, and the CPU's BLAS, whose order of sums depends on
// addresses, gives the same bits.
void StageInput(Arg& arg, Device& device) {
  if (!arg.off_device && reinterpret_cast<uintptr_t>(arg.data) % kVectorBytes == 0) return;
  void* copy = device.Scratch(arg.bytes());
  arg.off_device ? device.Upload(copy, arg.data, arg.bytes())
                 : device.Copy(copy, arg.data, arg.bytes());
  arg.data = copy;
}

}  // namespace

void* EmptyData() {
  alignas(kVectorBytes) static char nothing[1];
  return nothing;
}

void Infer(const Op& op, Call& call) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (!call.inputs[i] && !op.inputs[i].optional) {
      Refuse(op.inputs[i].name, " is None; it must be a tensor");
    }
  }
  for (const Arg& input : call.inputs) CheckCountable(input);
  for (size_t i = 0; i < call.outputs.size() && op.picks_outputs; ++i) {
    call.outputs[i].present = call.attr<int>("wanted") >> i & 1;
  }
  op.steps.infer_dtypes(call);
  op.steps.infer_shapes(call);
  for (const Arg& output : call.outputs) CheckCountable(output);
}

void CheckAndLaunch(const Op& op, Call& call, const std::function<void*(size_t)>& allocate) {
  Infer(op, call);
  std::vector<std::pair<const Arg*, void*>> in_place;  // Each such input, and its own memory.
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i].becomes.empty()) continue;
    CheckInPlaceInput(call.inputs[i], call);
    in_place.emplace_back(&call.inputs[i], call.inputs[i].data);
  }
  for (Arg& input : call.inputs) StageInput(input, *call.device);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    if (!call.outputs[i]) continue;
    const int input = op.InPlaceOf(i);
    call.outputs[i].data = input < 0 ? allocate(i) : call.inputs[input].data;
  }
  op.steps.run(call);
  for (const auto& [input, own] : in_place) {
    if (input->data != own) call.device->Copy(own, input->data, input->bytes());
  }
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
    for (Arg& arg : *args) arg.data = arg ? EmptyData() : nullptr;
  }
  Explainer explainer(gpu);
  call.device = &explainer;
  op.steps.run(call);
  return explainer.chosen;
}

}  // namespace paddle_ext
