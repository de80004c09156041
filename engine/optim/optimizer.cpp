#include "engine/optim/optimizer.h"

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

// A rule's step for one parameter: its new value.
using Step = std::function<Value(const Parameter& parameter, Value gradient, double weight_decay)>;

// Declares and writes what a step changes.
struct Memory {
  // The optimiser's tensor for a parameter, such as "fc.weight.exp_avg". It starts at zero.
  Value slot(const Parameter& parameter, const std::string& name) const {
    const StateSpec& spec = parameter.spec;
    return state.declare(parameter.value.graph(),
                         {spec.name + "." + name, spec.shape, StateRole::kOptimizer, {}, spec.channels_last});
  }

  void write(Value target, Value value) const { assign(target, proceed ? select(proceed, value, target) : value); }

  // average = beta * average + term. Returns the new value.
  Value decay_and_add(Value average, double beta, Value term) const {
    const Value updated = average * beta + term;
    write(average, updated);
    return updated;
  }

  StateTable& state;
  Value proceed;
};

Step begin(const Sgd& sgd, Value lr, const Memory& memory) {
  return [sgd, memory, descent = -lr](const Parameter& parameter, Value gradient, double weight_decay) {
    if (weight_decay != 0) gradient = parameter.value * weight_decay + gradient;
    if (sgd.momentum != 0) {
      const Value velocity = memory.decay_and_add(memory.slot(parameter, "momentum_buffer"), sgd.momentum, gradient);
      gradient = sgd.nesterov ? velocity * sgd.momentum + gradient : velocity;
    }
    return gradient * descent + parameter.value;
  };
}

Step begin(const AdamW& adam, Value lr, const Memory& memory) {
  // 1 - beta^t is the moving average of a constant 1. Tracking it that way cancels no digits while t is small.
  const auto bias_correction = [&](const std::string& name, double beta) {
    const Value correction = memory.state.declare(lr.graph(), {name, {}, StateRole::kOptimizer});
    return memory.decay_and_add(correction, beta, constant_like(lr, 1 - beta));
  };
  const Value descent = -(lr / bias_correction("bias_correction1", adam.beta1));
  const Value deviation_scale = 1.0 / sqrt(bias_correction("bias_correction2", adam.beta2));

  return [=](const Parameter& parameter, Value gradient, double weight_decay) {
    const Value weight = weight_decay == 0 ? parameter.value : parameter.value * (1.0 - lr * weight_decay);
    const Value mean_slot = memory.slot(parameter, "exp_avg");
    const Value square_slot = memory.slot(parameter, "exp_avg_sq");
    const Value mean = memory.decay_and_add(mean_slot, adam.beta1, gradient * (1 - adam.beta1));
    const Value square = memory.decay_and_add(square_slot, adam.beta2, gradient * gradient * (1 - adam.beta2));
    return mean / (sqrt(square) * deviation_scale + adam.epsilon) * descent + weight;
  };
}

}  // namespace

Update begin_updates(const OptimizerOptions& options, Value lr, StateTable& state, Value proceed) {
  const Memory memory{state, proceed};
  Step step = std::visit([&](const auto& rule) { return begin(rule, lr, memory); }, options.rule);
  return [options, memory, step = std::move(step)](const Parameter& parameter, Value gradient) {
    const bool decays = options.decay_norm_and_bias || parameter.spec.shape.rank() > 1;
    memory.write(parameter.value, step(parameter, gradient, decays ? options.weight_decay : 0));
  };
}

}  // namespace traind
