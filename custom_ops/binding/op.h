// How an op describes itself. One description serves Paddle's kernel, shape and dtype callbacks,
// the eager short path, and the report of which kernel a shape gets.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/gpu.h"

namespace paddle_ext {

// In a static graph, a size that is not known yet is negative.
using Shape = std::vector<int64_t>;

// An input or output. While shapes are inferred only `shape` is set, and so for `dtype`.
struct Arg {
  std::string_view name;
  bool present = false;  // False for an absent input or an unwanted output.
  Shape shape;
  Dtype dtype = Dtype::kOther;
  void* data = nullptr;  // Null exactly when not present.

  explicit operator bool() const { return present; }
  int rank() const { return shape.size(); }
  // The product of the sizes of axes [begin, end), or -1 if one of them is unknown.
  int64_t Count(int begin, int end) const;
  int64_t numel() const { return Count(0, rank()); }
  int64_t bytes() const { return numel() * SizeOf(dtype); }
};

enum class AttrType { kBool, kInt, kDouble, kString };
using AttrValue = std::variant<bool, int, double, std::string>;

// Where an op's work goes: to the CPU, to a GPU, or nowhere when it is only being explained.
class Device {
 public:
  virtual ~Device() = default;
  virtual const Gpu* gpu() const = 0;  // Null on the CPU.
  virtual CUstream_st* stream() const { return nullptr; }
  virtual void Submit(const Choice& choice, const std::function<Status(const Queue&)>& launch) = 0;
  virtual void Fill(void* data, int byte, int64_t bytes) = 0;
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
};

struct Call {
  std::vector<Arg> inputs, outputs;
  std::vector<std::pair<std::string_view, AttrValue>> attrs;
  Device* device = nullptr;

  // A name that this form of the op does not have gives an absent Arg, or a zero attribute.
  const Arg& operator[](std::string_view name) const;
  bool has_attr(std::string_view name) const;
  template <typename T>
  T attr(std::string_view name) const {
    for (const auto& [key, value] : attrs) {
      if (key == name) return std::get<T>(value);
    }
    return T{};
  }

  void SetShape(std::string_view output, const Shape& shape);
  void SetDtype(std::string_view output, Dtype dtype);
  void ZeroOutputs() const;

  template <typename Args>
  void Execute(const Args& args) const {
    if (!device->gpu()) return RunOnCpu(args);
    device->Submit(Choose(args, *device->gpu()), [&]([[maybe_unused]] const Queue& queue) {
#ifdef PADDLE_EXT_CUDA
      return Launch(args, queue);
#else
      return Status{"the library was built without CUDA"};
#endif
    });
  }
};

struct Input {
  std::string name;
  bool optional = false;
  std::string becomes;  // The output that is this input, changed in place; or empty.
};

inline Input Optional(std::string name) { return {std::move(name), true}; }

struct Attr {
  std::string name;
  AttrType type;
};

// The two inference functions also check the arguments, and both run before every `run`.
struct Steps {
  void (*infer_shapes)(Call&);
  void (*infer_dtypes)(Call&);
  void (*run)(const Call&);  // Null for a gradient that does not exist.
};

struct Op {
  std::string name;
  std::vector<Input> inputs;
  std::vector<std::string> outputs;
  std::vector<Attr> attrs;
  Steps steps;

  // The index of the input that an output is in place of, or -1.
  int InPlaceOf(size_t output) const;
};

// A differentiable input, and the forward's inputs and outputs that its gradient reads.
struct Gradient {
  std::string of;
  std::vector<std::string> saves;
};

// The gradient of a tensor `t` is named `t_grad`.
struct Backward {
  std::vector<Gradient> gradients;
  std::vector<Input> output_grads;
  Steps steps;
};

// Each returns true, so that it can initialize a static.
bool Register(const Op& op);
bool Register(const std::string& form, const Op& op);
bool Register(const Op& forward, const Backward& backward);
// For an op whose outputs are all gradients, of which the caller may want any subset.
bool RegisterCallableBackward(const Op& op);

}  // namespace paddle_ext
