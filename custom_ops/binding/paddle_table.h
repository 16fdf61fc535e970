// Our ops in Paddle's table of custom ops.
#pragma once

#include "op/registry.h"

namespace paddle_ext {

inline constexpr std::string_view kOpPrefix = "static_op_paddle_ext_";

// Adds FastDeploy's exact names for the two ops that it has, and returns those that no other
// library had taken. The C function is for a C++ predictor to look up.
std::vector<std::string> AddFastDeployNames();
extern "C" void paddle_ext_add_fastdeploy_names();

// Loading the library puts every op in Paddle's table, as a C++ predictor needs. Python wants each
// op only on its first use, so the module calls Withhold, which takes them out again. Release puts
// some back, and calls `load`, which is Paddle's loader for this library.
void Withhold();
void Release(const std::vector<std::string>& names, const std::function<void()>& load);

// The names by which Paddle knows the inputs and attributes of an op of order 0.
std::vector<std::string> PaddleInputNames(const Op& op);
std::vector<std::string> PaddleAttrNames(const Op& op);

}  // namespace paddle_ext
