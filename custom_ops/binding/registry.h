// The ops as Paddle knows them: one entry for each form that `Register` makes of an Op.
#pragma once

#include "binding/op.h"

namespace paddle_ext {

inline constexpr std::string_view kOpPrefix = "static_op_paddle_ext_";

// Registers with Paddle. `order` is 0 for the op `name` itself, 1 for its gradient and 2 for the
// gradient of that. `declared` is `op` with Paddle's names for the inputs and outputs.
void RegisterWithPaddle(const std::string& name, int order, const Op& op, const Op& declared);

// Adds FastDeploy's exact names for the two ops that it has, and returns those that no other
// library had taken. The second form is for a C++ predictor to look up.
std::vector<std::string> AddFastDeployNames();
extern "C" void paddle_ext_add_fastdeploy_names();

// Loading the library puts every op in Paddle's table. Withhold takes them out again. Release puts
// some back, and runs `load` while the table holds these alone.
void Withhold();
void Release(const std::vector<std::string>& names, const std::function<void()>& load);

// The op of order 0 with this name, less the prefix; or null.
const Op* FindOp(std::string_view name);
std::vector<std::string> OpNames();

// The names by which Paddle knows the inputs and attributes of an op of order 0.
std::vector<std::string> PaddleInputNames(const Op& op);
std::vector<std::string> PaddleAttrNames(const Op& op);

}  // namespace paddle_ext
