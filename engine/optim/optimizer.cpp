#include "engine/optim/optimizer.h"

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

// A rule's step for one parameter: its new value.
using Step = std::function<Value(const Parameter& parameter, Value gradient, double weight_decay)>;

// The optimiser's tensor for a parameter, such as "fc.weight.exp_avg". It starts at zero.
Value slot(StateTable& state, const Parameter& parameter, const std::string& name) {
  const StateSpec& spec = parameter.spec;
  return state.declare(parameter.value.graph(),
                       {spec.name + "." + name, spec.shape, StateRole::kOptimizer, {}, spec.channels_last});
}

// average = beta * average + term. Returns the new value.
Value decay_and_add(Value average, double beta, Value term) {
  const Value updated = average * beta + term;
  assign(average, updated);
  return updated;
}

Step begin(const Sgd& sgd, Value lr, StateTable& state) {
  return [sgd, &state, descent = -lr](const Parameter& parameter, Value gradient, double weight_decay) {
    if (weight_decay != 0) gradient = parameter.value * weight_decay + gradient;
    if (sgd.momentum != 0) {
      const Value velocity = decay_and_add(slot(state, parameter, "momentum_buffer"), sgd.momentum, gradient);
      gradient = sgd.nesterov ? velocity * sgd.momentum + gradient : velocity;
    }
    return gradient * descent + parameter.value;
  };
}

Step begin(const AdamW& adam, Value lr, StateTable& state) {
  // 1 - beta^t is the moving average of a constant 1. Tracking it that way cancels no digits while t is small.
  const auto bias_correction = [&](const std::string& name, double beta) {
    const Value correction = state.declare(lr.graph(), {name, {}, StateRole::kOptimizer});
    return decay_and_add(correction, beta, constant_like(lr, 1 - beta));
  };
  const Value descent = -(lr / bias_correction("bias_correction1", adam.beta1));
  const Value deviation_scale = 1.0 / sqrt(bias_correction("bias_correction2", adam.beta2));

  return [=, &state](const Parameter& parameter, Value gradient, double weight_decay) {
    const Value weight = weight_decay == 0 ? parameter.value : parameter.value * (1.0 - lr * weight_decay);
    const Value mean_slot = slot(state, parameter, "exp_avg");
    const Value square_slot = slot(state, parameter, "exp_avg_sq");
    const Value mean = decay_and_add(mean_slot, adam.beta1, gradient * (1 - adam.beta1));
    const Value square = decay_and_add(square_slot, adam.beta2, gradient * gradient * (1 - adam.beta2));
    return mean / (sqrt(square) * deviation_scale + adam.epsilon) * descent + weight;
  };
}

}  // namespace

Update begin_updates(const OptimizerOptions& options, Value lr, StateTable& state) {
  Step step = std::visit([&](const auto& rule) { return begin(rule, lr, state); }, options.rule);
  return [options, step = std::move(step)](const Parameter& parameter, Value gradient) {
    const bool decays = options.decay_norm_and_bias || parameter.spec.shape.rank() > 1;
    assign(parameter.value, step(parameter, gradient, decays ? options.weight_decay : 0));
  };
}

}  // namespace traind
