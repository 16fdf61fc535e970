#include <stdexcept>

#include "op/op.h"

namespace paddle_ext {

namespace {

// A call looks up about a hundred names. Most differ in their length or their first letter.
bool IsNamed(std::string_view name, std::string_view wanted) {
  return name.size() == wanted.size() && name[0] == wanted[0] && name == wanted;
}

}  // namespace

int64_t Arg::Count(int begin, int end) const {
  int64_t count = 1;
  for (int axis = begin; axis < end; ++axis) {
    if (shape[axis] < 0) return -1;
    count *= shape[axis];
  }
  return count;
}

void Call::CheckKnown(std::string_view name) const {
  for (const std::string_view known : *vocabulary) {
    if (IsNamed(known, name)) return;
  }
  throw std::logic_error("the op's code asks for '" + std::string(name) +
                         "', which no op of its source file has");
}

const Arg& Call::operator[](std::string_view name) const {
  for (const auto* args : {&inputs, &outputs}) {
    for (const Arg& arg : *args) {
      if (IsNamed(arg.name, name)) return arg;
    }
  }
  CheckKnown(name);
  static const Arg kAbsent;
  return kAbsent;
}

const AttrValue* Call::FindAttr(std::string_view name) const {
  for (const auto& [key, value] : attrs) {
    if (IsNamed(key, name)) return &value;
  }
  CheckKnown(name);
  return nullptr;
}

const AttrValue& Call::AttrNamed(std::string_view name) const {
  if (const AttrValue* value = FindAttr(name)) return *value;
  throw std::logic_error("the op's code asks for the attribute '" + std::string(name) +
                         "', which this op does not declare");
}

Arg* Call::FindOutput(std::string_view name) {
  for (Arg& arg : outputs) {
    if (IsNamed(arg.name, name)) return &arg;
  }
  CheckKnown(name);
  return nullptr;
}

void Call::SetShape(std::string_view output, const Shape& shape) {
  if (Arg* arg = FindOutput(output)) arg->shape = shape;
}

void Call::SetDtype(std::string_view output, Dtype dtype) {
  if (Arg* arg = FindOutput(output)) arg->dtype = dtype;
}

void Call::ZeroOutputs() const {
  for (const Arg& arg : outputs) {
    if (arg) device->Fill(arg.data, 0, arg.bytes());
  }
}

int Op::InPlaceOf(size_t output) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].becomes == outputs.at(output)) return i;
  }
  return -1;
}

Call Op::BlankCall() const {
  Call call{vocabulary};
  call.inputs.reserve(inputs.size());
  call.outputs.reserve(outputs.size());
  call.attrs.reserve(attrs.size());
  for (const Input& input : inputs) call.inputs.push_back({input.name, true});
  for (const std::string& output : outputs) call.outputs.push_back({output, true});
  return call;
}

}  // namespace paddle_ext
