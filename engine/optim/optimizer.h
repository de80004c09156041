#pragma once

#include <variant>

#include "engine/nn/scope.h"

namespace traind {

struct Sgd {
  double momentum = 0.9;
  bool nesterov = false;
};

struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

// The mathematics is PyTorch's.
struct OptimizerOptions {
  std::variant<Sgd, AdamW> rule;
  double weight_decay = 0;
  bool decay_norm_and_bias = false;  // Otherwise parameters with one axis are spared, as in timm.
};

// Appends one parameter's update, with the writes of the parameter and of its optimiser state.
using Update = std::function<void(const Parameter& parameter, Value gradient)>;

// Appends the work that all updates share. The optimiser's tensors go into `state`, which must outlive the result.
// If `proceed`, a scalar, is set, a step in which it is 0 leaves the parameters and the optimiser's tensors as they
// are.
Update begin_updates(const OptimizerOptions& options, Value lr, StateTable& state, Value proceed = {});

}  // namespace traind
