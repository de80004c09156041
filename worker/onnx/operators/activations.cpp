#include <cmath>
#include <limits>
#include <numbers>

#include "base/error.h"
#include "engine/nn/dropout.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensors each(const Call& call, const std::function<Value(Value)>& function) {
  return {call.emit().map({.emit = [&](const Values& x) { return function(x[0]); }}, {call.input(0)})};
}

Value if_positive(Value x, Value then, Value otherwise) {
  return select(greater(x, constant_like(x, 0)), then, otherwise);
}

// As with PyTorch's ReLU6, a value on a bound has no gradient.
Value clamp(Value x, double least, double most) {
  if (least == 0) {
    x = relu(x);
  } else if (least > -kInfinity) {
    x = select(greater(x, constant_like(x, least)), x, constant_like(x, least));
  }
  return most < kInfinity ? select(greater(constant_like(x, most), x), x, constant_like(x, most)) : x;
}

Value hyperbolic_tangent(Value x) { return sigmoid(x * 2) * 2 - 1; }

// The exponential sees no positive number, so neither it nor its gradient overflows.
Value softplus(Value x) { return if_positive(x, x, constant_like(x, 0)) + log(exp(if_positive(x, -x, x)) + 1); }
Value elu(Value x, double alpha) {
  return if_positive(x, x, (exp(if_positive(x, constant_like(x, 0), x)) - 1) * alpha);
}

// gelu(y) is y (1 + erf(y / sqrt 2)) / 2. Near 0, where that quotient loses its digits, the series takes over.
Value error_function(Value x) {
  const Value square = x * x;
  const Value is_far = greater(square, constant_like(x, 0.01));
  const Value y = select(is_far, x, constant_like(x, 1)) * std::numbers::sqrt2;
  const Value series = x * (2 * std::numbers::inv_sqrtpi) * ((square * 0.1 - 1.0 / 3) * square + 1);
  return select(is_far, gelu(y) * 2 / y - 1, series);
}

Tensors gelu_of_either_kind(const Call& call) {
  if (call.text("approximate", "none") != "tanh") return each(call, gelu);
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return each(call, [](Value x) { return x * sigmoid(x * (x * x * (0.044715 * kSlope) + kSlope)); });
}

Tensors clip(const Call& call) {
  const double least = call.input(1, -kInfinity).at(0);
  const double most = call.input(2, kInfinity).at(0);
  const auto fold = [](const double* x) { return std::min(std::max(x[2], x[0]), x[1]); };
  return {call.emit().map({fold, [&](const Values& x) { return clamp(x[2], least, most); }},
                          {Tensor::scalar(least), Tensor::scalar(most), call.input(0)})};
}

Tensors parametric_relu(const Call& call) {
  return {call.emit().map({.emit = [](const Values& x) { return if_positive(x[0], x[0], x[0] * x[1]); }},
                          {call.input(0), call.input(1)})};
}

Tensor log_probabilities(const Call& call) {
  const Tensor& x = call.input(0);
  const Dims order = with_axis_last(x.order(), x.axis(call.integer("axis", -1)));
  return Tensor::stored_as(log_softmax(call.emit().value(x, order)), order);
}

Tensors probabilities(const Call& call) {
  const Tensor logarithms = log_probabilities(call);
  return {Tensor::stored_as(exp(logarithms.data()), logarithms.order())};
}

Tensor dropped(const Call& call, const Tensor& x, double rate) {
  Network& network = call.emit().network();
  const int64_t samples = network.sample_keys.shape()[0];
  if (std::isnan(rate) || rate < 0 || rate >= 1)
    refuse("the share that is dropped must be at least 0 and below 1, not {}", rate);
  if (x.shape().count() % samples != 0) refuse("it must have as many elements for each of the {} samples", samples);
  const Value rows = reshape(call.emit().value(x), {samples, x.shape().count() / samples});
  return Tensor::computed(dropout(Scope(network) / call.operation().outputs[0], rows, rate), x.shape(), x.order());
}

bool is_training(const Call& call) { return call.emit().network().mode == Mode::kTraining; }

Tensors drop_out(const Call& call) {
  const Tensor& x = call.input(0);
  const double rate = call.input(1, 0.5).at(0);
  if (is_training(call) && call.input(2, 0).at(0) != 0 && rate != 0) return {dropped(call, x, rate)};
  return {x, Tensor::constant(Element::kBoolean, x.shape(), {1})};
}

// Evaluation gets the expected value, which undoes stochastic depth as it does dropout.
Tensors bernoulli(const Call& call) {
  const Tensor& chance = call.input(0);
  if (!chance.uniform()) refuse("it is supported only with one probability for all elements");
  if (!is_training(call) || chance.uniform() == 0.0) return {chance};
  const auto is_kept = [](const Values& x) { return greater(x[0], constant_like(x[0], 0)); };
  return {call.emit().map({.emit = is_kept}, {dropped(call, chance, 1 - *chance.uniform())})};
}

}  // namespace

std::vector<Operator> activation_operators() {
  using C = const Call&;
  return {
      {"Relu", [](C c) { return each(c, relu); }},
      {"LeakyRelu",
       [](C c) { return each(c, [&](Value x) { return if_positive(x, x, x * c.number("alpha", 0.01)); }); }},
      {"PRelu", parametric_relu},
      {"Clip", clip, {1, 2}},
      {"Elu", [](C c) { return each(c, [&](Value x) { return elu(x, c.number("alpha", 1)); }); }},
      {"Celu",
       [](C c) { return each(c, [alpha = c.number("alpha", 1)](Value x) { return elu(x / alpha, 1) * alpha; }); }},
      {"Selu",
       [](C c) {
         return each(c, [&](Value x) { return elu(x, c.number("alpha", 1.6732632)) * c.number("gamma", 1.050701); });
       }},
      {"Sigmoid", [](C c) { return each(c, sigmoid); }},
      {"HardSigmoid",
       [](C c) {
         return each(c, [&](Value x) { return clamp(x * c.number("alpha", 0.2) + c.number("beta", 0.5), 0, 1); });
       }},
      {"HardSwish", [](C c) { return each(c, [](Value x) { return x * clamp(x * (1.0 / 6) + 0.5, 0, 1); }); }},
      {"Tanh", [](C c) { return each(c, hyperbolic_tangent); }},
      {"Softplus", [](C c) { return each(c, softplus); }},
      {"Mish", [](C c) { return each(c, [](Value x) { return x * hyperbolic_tangent(softplus(x)); }); }},
      {"Erf", [](C c) { return each(c, error_function); }},
      {"Gelu", gelu_of_either_kind},
      {"Softmax", probabilities},
      {"LogSoftmax", [](C c) { return Tensors{log_probabilities(c)}; }},
      {"Dropout", drop_out, {1, 2}},
      {"Bernoulli", bernoulli, {0}},
  };
}

}  // namespace traind::onnx
