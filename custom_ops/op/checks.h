// Argument checks. Each message names the argument, what came and what is needed. Checks pass over
// absent arguments and unknown sizes.
#pragma once

#include <initializer_list>
#include <sstream>
#include <stdexcept>

#include "op/op.h"

namespace paddle_ext {

std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, Dtype dtype);

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

inline constexpr int64_t kUnknown = -1;
inline constexpr std::initializer_list<Dtype> kHalfTypes = {Dtype::kFloat16, Dtype::kBFloat16};
inline constexpr std::initializer_list<Dtype> kFloatTypes = {Dtype::kFloat16, Dtype::kBFloat16,
                                                             Dtype::kFloat32, Dtype::kFloat64};

// size * factor / divisor, rounded up; unknown if the size is.
inline int64_t Scaled(int64_t size, int64_t factor, int64_t divisor = 1) {
  return size < 0 ? kUnknown : CeilDiv(size * factor, divisor);
}

inline Shape WithLastSize(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

bool Matches(const Shape& a, const Shape& b);

// `meaning` says where the needed shape comes from, such as "[K, N]".
void CheckShape(const Arg& arg, const Shape& needed, std::string_view meaning);
void CheckRank(const Arg& arg, int rank, std::string_view meaning);
void CheckHasAxis(const Arg& arg);
void CheckDtype(const Arg& arg, std::initializer_list<Dtype> allowed);
void CheckSameDtype(const Arg& arg, const Arg& other);
// An empty tensor may have any other sizes, and their product must not overflow an offset.
void CheckCountable(const Arg& arg);
// For an input that is changed in place.
void CheckUnshared(const Arg& arg, const Call& call);

// Returns the position of the string attribute's value among `options`.
int CheckOption(const Call& call, std::string_view attr,
                std::initializer_list<std::string_view> options);

}  // namespace paddle_ext
