#include "engine/optim/optimizer.h"

#include <cmath>

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/optim/loss_scale.h"

namespace traind {
namespace {

// The layers' rates are data, with or without layer decay. As constants, they would give each layer kernels of its own.
Value rates_by_layer(Value lr, int layers, double decay) {
  const Value distance_from_head = static_cast<double>(layers - 1) - iota(lr.graph(), layers);
  return exp(distance_from_head * std::log(decay)) * lr;
}

Value of_layer(Value by_layer, const Parameter& parameter) {
  const Value one = slice(by_layer, 0, parameter.layer, 1);
  return parameter.spec.shape.rank() == 0 ? reshape(one, {}) : one;
}

// The decay rises from a half as (9 + step) / (18 + step), so that an average spans about the last tenth of the steps
// until it reaches `decay`. At a constant decay, a short job's average would still be its initial weights.
Value average_gain(Value step, double decay, bool warms_up) {
  const Value settled = constant(step.graph(), 1 - decay);
  if (!warms_up) return settled;
  const Value warming = 9.0 / (cast(step, DType::kF32) + 18);
  return select(greater(warming, settled), warming, settled);
}

Value squared_norm(Value x) { return sum(x * x, {}); }

// Declares and writes what a step changes.
struct Memory {
  // The optimiser's tensor for a parameter, such as "fc.weight.exp_avg". It starts at zero.
  Value slot(const Parameter& parameter, const std::string& name) const {
    const StateSpec& spec = parameter.spec;
    return state.declare(parameter.value.graph(), spec.companion(spec.name + "." + name, StateRole::kOptimizer));
  }

  // Returns what the target then holds.
  Value write(Value target, Value value) const {
    if (proceed) value = select(proceed, value, target);
    assign(target, value);
    return value;
  }

  // average = beta * average + term. Returns the new value.
  Value decay_and_add(Value average, double beta, Value term) const {
    const Value updated = average * beta + term;
    write(average, updated);
    return updated;
  }

  StateTable& state;
  Value proceed;  // An optional scalar. In a step in which it is 0, no write changes anything.
};

auto begin(const Sgd& sgd, Value rates, double weight_decay, const Memory& memory) {
  return [=, descents = -rates](const Parameter& parameter, Value gradient, bool decays) {
    const Value descent = of_layer(descents, parameter);
    if (decays) gradient = parameter.value * weight_decay + gradient;
    if (sgd.momentum != 0) {
      const Value velocity = memory.decay_and_add(memory.slot(parameter, "momentum_buffer"), sgd.momentum, gradient);
      gradient = sgd.nesterov ? velocity * sgd.momentum + gradient : velocity;
    }
    return gradient * descent + parameter.value;
  };
}

auto begin(const Lars& lars, Value rates, double weight_decay, const Memory& memory) {
  const auto sgd = begin(Sgd{lars.momentum, lars.nesterov}, rates, 0, memory);
  return [=](const Parameter& parameter, Value gradient, bool decays) {
    if (!decays) return sgd(parameter, gradient, false);
    const Value weight_squares = squared_norm(parameter.value);
    const Value gradient_squares = squared_norm(gradient);
    const Value weight_norm = sqrt(weight_squares);
    const Value gradient_norm = sqrt(gradient_squares);
    const Value ratio = weight_norm * lars.trust / (gradient_norm + weight_norm * weight_decay + lars.epsilon);
    const Value one = constant_like(ratio, 1);
    const Value trust = select(weight_norm, select(gradient_norm, ratio, one), one);
    return sgd(parameter, (parameter.value * weight_decay + gradient) * trust, false);
  };
}

auto begin(const AdamW& adam, Value rates, double weight_decay, const Memory& memory) {
  // 1 - beta^t is the moving average of a constant 1. Tracking it that way cancels no digits while t is small.
  const auto bias_correction = [&](const std::string& name, double beta) {
    const Value correction = memory.state.declare(rates.graph(), {name, {}, StateRole::kOptimizer});
    return memory.decay_and_add(correction, beta, constant_like(rates, 1 - beta));
  };
  const Value descents = -(rates / bias_correction("bias_correction1", adam.beta1));
  const Value deviation_scale = 1.0 / sqrt(bias_correction("bias_correction2", adam.beta2));
  const Value shrinkages = 1.0 - rates * weight_decay;

  return [=](const Parameter& parameter, Value gradient, bool decays) {
    const Value descent = of_layer(descents, parameter);
    const Value weight = decays ? parameter.value * of_layer(shrinkages, parameter) : parameter.value;
    const Value mean_slot = memory.slot(parameter, "exp_avg");
    const Value square_slot = memory.slot(parameter, "exp_avg_sq");
    const Value mean = memory.decay_and_add(mean_slot, adam.beta1, gradient * (1 - adam.beta1));
    const Value square = memory.decay_and_add(square_slot, adam.beta2, gradient * gradient * (1 - adam.beta2));
    return mean / (sqrt(square) * deviation_scale + adam.epsilon) * descent + weight;
  };
}

}  // namespace

Optimizer::Optimizer(const OptimizerOptions& options, Value step, Value lr, int layers, StateTable& state,
                     Value loss_scale)
    : options_(options),
      rates_(rates_by_layer(lr, layers, options.layer_decay)),
      average_gain_(options.ema > 0 ? average_gain(step, options.ema, options.ema_warmup) : Value()),
      state_(state),
      loss_scale_(loss_scale) {
  if (!loss_scale && options.clip_norm == 0) begin_updates({});
}

void Optimizer::add(const Parameter& parameter, Value gradient) {
  if (rule_) return update(parameter, gradient);
  waiting_.push_back({parameter, gradient, squared_norm(gradient)});  // Measured while the gradient is in cache.
}

void Optimizer::add_statistic(const Parameter& statistic) { update_average(statistic.spec, statistic.value); }

void Optimizer::finish() {
  if (rule_) return;
  Graph& graph = rates_.graph();
  graph.set_label("optimizer");
  const Value zero = constant(graph, 0);
  const Value one = constant(graph, 1);
  Value squares = zero;
  for (const Waiting& entry : waiting_) squares = squares + entry.squared_norm;

  Value factor = loss_scale_ ? one / loss_scale_ : one;
  if (options_.clip_norm > 0) {
    const Value ratio = options_.clip_norm / (sqrt(squares) * factor + 1e-6);
    factor = factor * select(greater(ratio, one), one, ratio);
  }
  const Value all_finite = loss_scale_ ? equal(squares * 0, zero) : Value();  // Zero times infinity or NaN is NaN.
  if (loss_scale_) adapt_loss_scale(loss_scale_, all_finite, state_);

  begin_updates(all_finite);
  for (const Waiting& entry : waiting_) {
    graph.set_label(entry.parameter.spec.name);
    update(entry.parameter, entry.gradient * factor);
  }
}

void Optimizer::begin_updates(Value proceed) {
  proceed_ = proceed;
  const Memory memory{state_, proceed};
  rule_ = std::visit([&](const auto& rule) { return Rule(begin(rule, rates_, options_.weight_decay, memory)); },
                     options_.rule);
}

void Optimizer::update(const Parameter& parameter, Value gradient) {
  const bool is_spared = parameter.is_embedding || (parameter.spec.shape.rank() <= 1 && !options_.decay_norm_and_bias);
  const bool decays = options_.weight_decay != 0 && !is_spared;
  update_average(parameter.spec, Memory{state_, proceed_}.write(parameter.value, rule_(parameter, gradient, decays)));
}

void Optimizer::update_average(const StateSpec& spec, Value value) {
  if (!average_gain_) return;
  const Value average = state_.declare(value.graph(), spec.companion(average_name(spec.name), StateRole::kAverage));
  assign(average, (value - average) * average_gain_ + average);
}

}  // namespace traind
