// How an op describes itself. One description serves Paddle's kernel and inference callbacks, the
// direct path for eager calls, and the report of which kernel a shape gets.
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

// An input or output tensor. During shape inference only `shape` is set, and during dtype inference
// only `dtype`.
struct Arg {
  std::string_view name;
  bool present = false;  // False for an absent input or an unwanted output.
  Shape shape;
  Dtype dtype = Dtype::kOther;
  void* data = nullptr;     // Null exactly when not present.
  bool off_device = false;  // An input in host memory, of a call that runs on a GPU.
  bool is_spare = false;    // An expendable input that nothing else refers to (see Input).

  explicit operator bool() const { return present; }
  int rank() const { return shape.size(); }
  // The product of the sizes of axes [begin, end), or -1 if one of them is unknown.
  int64_t Count(int begin, int end) const;
  int64_t numel() const { return Count(0, rank()); }
  int64_t bytes() const { return numel() * SizeOf(dtype); }
  // The number of rows, when the tensor is seen as a matrix whose columns are its last axis.
  int64_t rows() const { return Count(0, rank() - 1); }
};

enum class AttrType { kBool, kInt, kDouble, kString };
using AttrValue = std::variant<bool, int, double, std::string, Shape>;

// Where one call's work goes: to the CPU, to a GPU's stream, or into a list for `kernel_for`.
class Device {
 public:
  virtual ~Device() = default;
  virtual const Gpu* gpu() const = 0;  // Null on the CPU.
  // Uninitialized memory for a temporary tensor, which lasts until the call ends.
  virtual void* Scratch(int64_t bytes) = 0;
  virtual size_t ScratchCount() const { return 0; }
  virtual void KeepScratch(size_t /*count*/) {}  // Frees all but the first `count`.
  virtual void Submit(const Choice& choice, const std::function<Status(const Queue&)>& launch) = 0;
  virtual void Fill(void* data, int byte, int64_t bytes) = 0;
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
  // Copies from host memory, which the caller may reuse as soon as this returns.
  virtual void Upload(void* to, const void* from, int64_t bytes) { Copy(to, from, bytes); }
  // Copies to host memory, and waits for the copy.
  virtual void Download(void* to, const void* from, int64_t bytes) { Copy(to, from, bytes); }
  // Whether work is only being recorded, as into a CUDA graph, so that nothing can be downloaded.
  virtual bool IsCapturing() const { return false; }
};

// Frees the scratch memory that was taken while it lived.
class ScratchScope {
 public:
  explicit ScratchScope(Device& device) : device_(device), count_(device.ScratchCount()) {}
  ScratchScope(const ScratchScope&) = delete;
  ~ScratchScope() { device_.KeepScratch(count_); }

 private:
  Device& device_;
  size_t count_;
};

// The names of the inputs, outputs and attributes of all the ops that one source file registers.
using Vocabulary = std::vector<std::string_view>;

// The arguments of one call of an op.
//
// The ops of a file share their code, so that code may ask for a name that only another of them
// has. Such a tensor is absent, and such an attribute must be read with `attr_or`. Any other name
// is a mistake in our code, and throws std::logic_error.
struct Call {
  const Vocabulary* vocabulary;
  std::vector<Arg> inputs, outputs;
  std::vector<std::pair<std::string_view, AttrValue>> attrs;
  Device* device = nullptr;

  const Arg& operator[](std::string_view name) const;
  bool has_attr(std::string_view name) const { return FindAttr(name); }
  template <typename T>
  T attr(std::string_view name) const {
    return std::get<T>(AttrNamed(name));
  }
  template <typename T>
  T attr_or(std::string_view name, T absent) const {
    const AttrValue* value = FindAttr(name);
    return value ? std::get<T>(*value) : absent;
  }

  void SetShape(std::string_view output, const Shape& shape);
  void SetDtype(std::string_view output, Dtype dtype);
  void ZeroOutputs() const;
  void* Scratch(int64_t elements, Dtype dtype) const {
    return device->Scratch(elements * SizeOf(dtype));
  }
  void* Zeros(int64_t elements, Dtype dtype) const {
    void* zeros = Scratch(elements, dtype);
    device->Fill(zeros, 0, elements * SizeOf(dtype));
    return zeros;
  }

  // Runs one kernel's argument struct on the call's device (see common/gpu.h).
  template <typename Args>
  void Execute(const Args& args) const {
    device->gpu() ? Submit(args) : RunOnCpu(args);
  }

  // The same for a kernel that only a GPU has.
  template <typename Args>
  void Submit(const Args& args) const {
    device->Submit(Choose(args, *device->gpu()), [&]([[maybe_unused]] const Queue& queue) {
#ifdef PADDLE_EXT_CUDA
      return Launch(args, queue);
#else
      return Status{"the library was built without CUDA"};
#endif
    });
  }

 private:
  const AttrValue* FindAttr(std::string_view name) const;
  const AttrValue& AttrNamed(std::string_view name) const;
  Arg* FindOutput(std::string_view name);
  void CheckKnown(std::string_view name) const;
};

struct Input {
  std::string name;
  bool optional = false;
  std::string becomes;  // The output that is this input, changed in place; or empty.
  // A forward's output that a gradient op may use up. If nothing else refers to it, the op may
  // overwrite it, and it is then freed, or its memory goes to the output `heir`. A second backward
  // finds it absent, and must make it again.
  bool is_expendable = false;
  std::string heir;
};

inline Input Optional(std::string name) { return {std::move(name), true}; }
inline Input Expendable(std::string name, std::string heir = "") {
  return {std::move(name), true, "", true, std::move(heir)};
}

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
  const Vocabulary* vocabulary = nullptr;  // Set when the op is registered.
  bool picks_outputs = false;  // Output i is present only if the attribute `wanted` has bit i.

  // The index of the input that an output replaces in place, or -1.
  int InPlaceOf(size_t output) const;
  // A call with all the inputs and outputs present, and with no shapes, dtypes or attributes yet.
  Call BlankCall() const;
};

}  // namespace paddle_ext
