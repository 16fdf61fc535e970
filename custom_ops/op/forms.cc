// Paddle does not tell a custom gradient which of its outputs are wanted, so an op is registered
// once for each set of wanted gradients. We call each such registration a form of the op:
// `layer_norm` gives every gradient, and `layer_norm_for_x_bias` only two. Python picks the form,
// and exported models hold these names.
#include <algorithm>

#include "op/registry.h"

namespace paddle_ext::registration {
namespace {

using Names = std::vector<std::string>;

bool Has(const Names& names, const std::string& name) {
  return std::count(names.begin(), names.end(), name);
}

std::string WithoutGrad(const std::string& name) { return name.substr(0, name.rfind("_grad")); }

// Calls `body(form name, subset)` for each subset of `all` but the empty one.
template <typename Body>
void ForEachForm(const std::string& name, const Names& all, Body body) {
  for (unsigned set = 1; set < 1u << all.size(); ++set) {
    Names wanted;
    std::string form = name + "_for";
    for (size_t i = 0; i < all.size(); ++i) {
      if (set >> i & 1) form += "_" + wanted.emplace_back(all[i]);
    }
    body(wanted == all ? name : form, wanted);
  }
}

// In a gradient op, Paddle finds the gradient of `t` under the name t@GRAD.
Op WithPaddleNames(Op op, const Op& forward) {
  const auto rename = [&](std::string& name) {
    const std::string of = WithoutGrad(name);
    const auto is_optional = [&](const Input& input) { return input.name == of && input.optional; };
    const bool optional = std::any_of(forward.inputs.begin(), forward.inputs.end(), is_optional);
    if (of != name) name = of + (optional ? "@OPTIONAL@GRAD" : "@GRAD");
  };
  for (Input& input : op.inputs) {
    // Paddle 3 cannot find an optional gradient, though eager mode leaves out an unused one.
    if (WithoutGrad(input.name) != input.name || input.is_expendable) input.optional = false;
    rename(input.name);
  }
  for (std::string& output : op.outputs) rename(output);
  return op;
}

// A gradient for `op` that raises when it runs. Without one, a second derivative would silently be
// zero, and Paddle 2.6's to_static could not return the op's result.
Op Refusal(const Op& op) {
  Op refusal{op.name};
  for (const Input& input : op.inputs) {
    if (input.optional || !input.becomes.empty()) continue;
    refusal.inputs.push_back(input);
    const std::string gradient = input.name + "@GRAD";
    refusal.outputs.push_back(Has(op.outputs, gradient) ? gradient + "@NEW" : gradient);
  }
  for (const std::string& output : op.outputs) refusal.inputs.push_back({output + "@GRAD"});
  const auto like_inputs = [](Call& call) {
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      call.outputs[i].shape = call.inputs[i].shape;
      call.outputs[i].dtype = call.inputs[i].dtype;
    }
  };
  refusal.steps = {like_inputs, like_inputs, nullptr};
  return refusal;
}

// The gradient op of one form. It holds on to only the tensors that its gradients read.
Op GradientOp(const Op& forward, const std::vector<Gradient>& gradients, const Names& wanted,
              const std::vector<Input>& output_grads, const Steps& steps) {
  Op op{forward.name + "_grad", {}, {}, forward.attrs, steps};
  Names saved;
  for (const Gradient& gradient : gradients) {
    if (!Has(wanted, gradient.of)) continue;
    saved.insert(saved.end(), gradient.saves.begin(), gradient.saves.end());
    op.outputs.push_back(gradient.of + "_grad");
  }
  for (const Input& input : forward.inputs) {
    if (Has(saved, input.name)) op.inputs.push_back(input);
  }
  for (const std::string& output : forward.outputs) {
    if (Has(saved, output)) op.inputs.push_back({output});
  }
  op.inputs.insert(op.inputs.end(), output_grads.begin(), output_grads.end());
  return op;
}

// A form's wanted inputs are required, except under the plain name, which also serves inference.
Op Requiring(Op op, const std::string& form, const Names& wanted) {
  for (Input& input : op.inputs) {
    if (form != op.name && Has(wanted, input.name)) input.optional = false;
  }
  return op;
}

void AddWithoutGradient(Site& site, const std::string& name, const Op& op) {
  const Op refusal = Refusal(op);
  AddToTable(site, name, 0, op, op);
  AddToTable(site, name, 1, refusal, refusal);
}

void AddWithGradient(Site& site, const std::string& name, const Op& op, const Op& gradient) {
  const Op declared = WithPaddleNames(gradient, op), refusal = Refusal(declared);
  AddToTable(site, name, 0, op, op);
  AddToTable(site, name, 1, gradient, declared);
  AddToTable(site, name, 2, refusal, refusal);
}

}  // namespace

void AddPlain(Site site, const std::string& name, const Op& op) {
  AddWithoutGradient(site, name, op);
}

void AddDifferentiable(Site site, const Op& forward, const std::vector<Gradient>& gradients,
                       const std::vector<Input>& output_grads, const Steps& grad_steps) {
  Names all;
  for (const Gradient& gradient : gradients) all.push_back(gradient.of);
  ForEachForm(forward.name, all, [&](const std::string& form, const Names& wanted) {
    const Op op = Requiring(forward, form, wanted);
    AddWithGradient(site, form, op, GradientOp(op, gradients, wanted, output_grads, grad_steps));
  });
}

void AddInOneForm(Site site, Op op, const Names& gradients_of,
                  const std::vector<Input>& grad_inputs, const Steps& grad_steps) {
  op.attrs.push_back({"wanted", AttrType::kInt});
  Op gradient{op.name + "_grad", grad_inputs, {}, op.attrs, grad_steps};
  for (const std::string& name : gradients_of) gradient.outputs.push_back(name + "_grad");
  gradient.picks_outputs = true;
  AddWithGradient(site, op.name, op, gradient);
}

// Paddle 3 cannot load an op whose name ends in _grad, so these are registered as _backward.
void AddCallableGrad(Site site, const Op& whole, const Names& gradients_of) {
  ForEachForm(whole.name, gradients_of, [&](const std::string& form, const Names& wanted) {
    Op op = Requiring(whole, form, wanted);
    op.name = whole.name.substr(0, whole.name.rfind("_backward")) + "_grad";
    for (const std::string& name : wanted) op.outputs.push_back(name + "_grad");
    AddWithoutGradient(site, form, op);
  });
}

}  // namespace paddle_ext::registration
