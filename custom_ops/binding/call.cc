#include "binding/op.h"

namespace paddle_ext {

int64_t Arg::Count(int begin, int end) const {
  int64_t count = 1;
  for (int axis = begin; axis < end; ++axis) {
    if (shape[axis] < 0) return -1;
    count *= shape[axis];
  }
  return count;
}

const Arg& Call::operator[](std::string_view name) const {
  for (const auto* args : {&inputs, &outputs}) {
    for (const Arg& arg : *args) {
      if (arg.name == name) return arg;
    }
  }
  static const Arg kAbsent;
  return kAbsent;
}

bool Call::has_attr(std::string_view name) const {
  for (const auto& attr : attrs) {
    if (attr.first == name) return true;
  }
  return false;
}

void Call::SetShape(std::string_view output, const Shape& shape) {
  for (Arg& arg : outputs) {
    if (arg.name == output) arg.shape = shape;
  }
}

void Call::SetDtype(std::string_view output, Dtype dtype) {
  for (Arg& arg : outputs) {
    if (arg.name == output) arg.dtype = dtype;
  }
}

void Call::ZeroOutputs() const {
  for (const Arg& arg : outputs) device->Fill(arg.data, 0, arg.bytes());
}

int Op::InPlaceOf(size_t output) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].becomes == outputs.at(output)) return i;
  }
  return -1;
}

}  // namespace paddle_ext
