// How a source file registers its ops with Paddle.
//
// Paddle takes bare function pointers, and does not tell a callback which op it serves. So each
// registered op needs three functions of its own, which we call a slot. The templates below make
// exactly as many slots as an op needs, so there is no limit on the number of ops.
#pragma once

#include <array>
#include <utility>

#include "op/op.h"

namespace paddle {
class any;
class CustomOpKernelContext;
}  // namespace paddle

namespace phi {
enum class DataType;
}

namespace paddle_ext {

// A differentiable input, and the forward's inputs and outputs that its gradient reads. The
// gradient of a tensor `t` is named `t_grad`.
struct Gradient {
  std::string of;
  std::vector<std::string> saves;
};

namespace registration {

using Anys = std::vector<paddle::any>;
using Shapes = std::vector<Shape>;
using Types = std::vector<phi::DataType>;

// What the callbacks do, in binding/callbacks.cc.
void RunKernel(const Op& op, paddle::CustomOpKernelContext* context);
Shapes InferShapes(const Op& op, const Shapes& shapes, const Anys& attrs);
Types InferDtypes(const Op& op, const Types& types, const Anys& attrs);

struct Slot {
  const Op** op;  // The variable from which the three callbacks read their op.
  void (*kernel)(paddle::CustomOpKernelContext*);
  Shapes (*infer_shapes)(const Shapes&, const std::vector<Shapes>&, const Anys&);
  Types (*infer_dtypes)(const Types&, const std::vector<Types>&, const Anys&);
};

template <const Op& kOwner, size_t kIndex>
Slot MakeSlot() {
  static const Op* op;
  return {&op, [](paddle::CustomOpKernelContext* context) { RunKernel(*op, context); },
          [](const Shapes& shapes, const std::vector<Shapes>&, const Anys& attrs) {
            return InferShapes(*op, shapes, attrs);
          },
          [](const Types& types, const std::vector<Types>&, const Anys& attrs) {
            return InferDtypes(*op, types, attrs);
          }};
}

// The slots of one op, and the source file that defines it.
struct Site {
  std::vector<Slot> slots;
  const char* file;
};

template <const Op& kOwner, size_t... kIndex>
Site MakeSite(std::index_sequence<kIndex...>, const char* file) {
  return {{MakeSlot<kOwner, kIndex>()...}, file};
}

// An op with `gradients` optional gradients has a form for each non-empty set of them (forms.cc).
constexpr size_t FormCount(size_t gradients) { return (size_t{1} << gradients) - 1; }

void AddPlain(Site site, const std::string& name, const Op& op);
void AddDifferentiable(Site site, const Op& op, const std::vector<Gradient>& gradients,
                       const std::vector<Input>& output_grads, const Steps& grad_steps);
void AddInOneForm(Site site, Op op, const std::vector<std::string>& gradients_of,
                  const std::vector<Input>& grad_inputs, const Steps& grad_steps);
void AddCallableGrad(Site site, const Op& op, const std::vector<std::string>& gradients_of);

}  // namespace registration

// Each of these returns true, so that it can initialize a static.

// An op without a gradient. Its second slot is for a gradient that raises.
template <const Op& kOp>
bool Register(const std::string& name = kOp.name, const char* file = __builtin_FILE()) {
  using namespace registration;
  AddPlain(MakeSite<kOp>(std::make_index_sequence<2>(), file), name, kOp);
  return true;
}

// An op for autograd. Each form takes three slots: the op, its gradient, and a second derivative
// that raises.
template <const Op& kOp, size_t kCount>
bool RegisterDifferentiable(const Gradient (&gradients)[kCount],
                            const std::vector<Input>& output_grads, const Steps& grad_steps,
                            const char* file = __builtin_FILE()) {
  using namespace registration;
  AddDifferentiable(MakeSite<kOp>(std::make_index_sequence<3 * FormCount(kCount)>(), file), kOp,
                    {gradients, gradients + kCount}, output_grads, grad_steps);
  return true;
}

// The same for an op with too many gradients to have a form for each set. It gets a last
// attribute, `wanted`, whose bit i asks for the gradient of gradients_of[i]. Those inputs must be
// optional, because only then does Paddle let their gradients be missing.
template <const Op& kOp>
bool RegisterInOneForm(const std::vector<std::string>& gradients_of,
                       const std::vector<Input>& grad_inputs, const Steps& grad_steps,
                       const char* file = __builtin_FILE()) {
  using namespace registration;
  AddInOneForm(MakeSite<kOp>(std::make_index_sequence<3>(), file), kOp, gradients_of, grad_inputs,
               grad_steps);
  return true;
}

// A gradient that users call directly, such as `ops.layer_norm_grad`. kOp lists no outputs: they
// are the gradients of the named inputs, of which a caller may want any subset.
template <const Op& kOp, size_t kCount>
bool RegisterCallableGrad(const char* const (&gradients_of)[kCount],
                          const char* file = __builtin_FILE()) {
  using namespace registration;
  AddCallableGrad(MakeSite<kOp>(std::make_index_sequence<2 * FormCount(kCount)>(), file), kOp,
                  {gradients_of, gradients_of + kCount});
  return true;
}

}  // namespace paddle_ext
