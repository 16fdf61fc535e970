#include "op/checks.h"

#include <algorithm>

namespace paddle_ext {
namespace {

template <typename Item>
std::string Alternatives(std::initializer_list<Item> items, const char* quote) {
  std::ostringstream text;
  for (const Item& item : items) {
    if (&item != items.begin()) text << (&item + 1 == items.end() ? " or " : ", ");
    text << quote << item << quote;
  }
  return text.str();
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, Dtype dtype) { return stream << NameOf(dtype); }

bool Matches(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](int64_t x, int64_t y) { return x == y || x < 0 || y < 0; });
}

void CheckShape(const Arg& arg, const Shape& needed, std::string_view meaning) {
  if (!arg || Matches(arg.shape, needed)) return;
  Refuse(arg.name, " has shape ", arg.shape, "; it must be ", needed, " (", meaning, ")");
}

void CheckRank(const Arg& arg, int rank, std::string_view meaning) {
  if (!arg || arg.rank() == rank) return;
  Refuse(arg.name, " has shape ", arg.shape, "; it must be ", rank, "-D (", meaning, ")");
}

void CheckHasAxis(const Arg& arg) {
  if (arg && arg.rank() == 0) Refuse(arg.name, " has shape []; it must have at least one axis");
}

void CheckDtype(const Arg& arg, std::initializer_list<Dtype> allowed) {
  if (!arg || std::count(allowed.begin(), allowed.end(), arg.dtype)) return;
  Refuse(arg.name, " has dtype ", arg.dtype, "; it must be ", Alternatives(allowed, ""));
}

void CheckSameDtype(const Arg& arg, const Arg& other) {
  if (!arg || !other || arg.dtype == other.dtype) return;
  Refuse(arg.name, " has dtype ", arg.dtype, "; it must be ", other.dtype, ", as ", other.name,
         " is");
}

void CheckCountable(const Arg& arg) {
  double count = 1;
  for (const int64_t size : arg.shape) count *= Max(size, 1);
  if (count <= 0x1p40) return;
  Refuse(arg.name, " has shape ", arg.shape, "; its nonzero sizes must multiply to at most 2^40");
}

void CheckUnshared(const Arg& arg, const Call& call) {
  const auto begin = [](const Arg& a) { return reinterpret_cast<int64_t>(a.data); };
  const auto end = [&](const Arg& a) { return begin(a) + a.bytes(); };
  for (const Arg& other : call.inputs) {
    if (&other == &arg || Max(begin(arg), begin(other)) >= Min(end(arg), end(other))) continue;
    Refuse(arg.name, " shares memory with ", other.name, "; it must not, as it changes in place");
  }
}

int CheckOption(const Call& call, std::string_view attr,
                std::initializer_list<std::string_view> options) {
  const auto value = call.attr<std::string>(attr);
  const auto found = std::find(options.begin(), options.end(), value);
  if (found == options.end()) {
    Refuse(attr, " is '", value, "'; it must be ", Alternatives(options, "'"));
  }
  return found - options.begin();
}

}  // namespace paddle_ext
