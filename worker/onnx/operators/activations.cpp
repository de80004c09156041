#include <cmath>
#include <limits>
#include <numbers>

#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensors each(const Call& call, const std::function<Value(Value)>& function) {
  const auto emit = [&](const Values& x) { return function(cast(x[0], DType::kF32)); };
  return {call.emit().map({.emit = emit}, {call.input(0)})};
}

Value if_positive(Value x, Value then, Value otherwise) {
  return select(greater(x, constant_like(x, 0)), then, otherwise);
}

// As with PyTorch's ReLU6, a value on a bound has no gradient.
Value clamp(Value x, double least, double most) {
  if (least == 0 && is_float(x.dtype())) {
    x = relu(x);
  } else if (least > -kInfinity) {
    x = select(greater(x, constant_like(x, least)), x, constant_like(x, least));
  }
  return most < kInfinity ? select(greater(constant_like(x, most), x), x, constant_like(x, most)) : x;
}

// The exponential sees no positive number, so neither it nor its gradient overflows.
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
  double least = call.input(1, -kInfinity).at(0);
  double most = call.input(2, kInfinity).at(0);
  const Element element = call.input(0).element();
  if (element == Element::kInteger && least <= INT32_MIN) least = -kInfinity;
  if (element == Element::kInteger && most >= INT32_MAX) most = kInfinity;
  const auto fold = [](const double* x) { return std::min(std::max(x[2], x[0]), x[1]); };
  if (call.input(0).is_constant()) {
    return {call.emit().map({fold}, {Tensor::scalar(least), Tensor::scalar(most), call.input(0)})};
  }
  return {call.emit().map({.emit = [&](const Values& x) { return clamp(x[0], least, most); }}, {call.input(0)})};
}

Tensors rectified(const Call& call) {
  const auto emit = [](const Values& x) { return clamp(x[0], 0, kInfinity); };
  return {call.emit().map({[](const double* x) { return std::max(x[0], 0.0); }, emit}, {call.input(0)})};
}

Tensors parametric_relu(const Call& call) {
  return {call.emit().map({.emit = [](const Values& x) { return if_positive(x[0], x[0], x[0] * x[1]); }},
                          {call.input(0), call.input(1)})};
}

int softmax_axis(const Call& call) { return call.input(0).axis(call.integer("axis", -1)); }

// Near 0, where adding or subtracting 1 would lose the digits, these two use their series.
Value log_of_one_more(Value x) {
  return select(greater(x * x, constant_like(x, 1e-3)), log(x + 1), x * (1.0 - x * (0.5 - x * (1.0 / 3 - x * 0.25))));
}

Value exp_less_one(Value x) {
  return select(greater(x * x, constant_like(x, 1e-3)), exp(x) - 1, x * (x * (x * (x / 24 + 1.0 / 6) + 0.5) + 1));
}

}  // namespace

Value hyperbolic_tangent(Value x) { return sigmoid(x * 2) * 2 - 1; }

// The exponential sees no positive number, so neither it nor its gradient overflows.
Value softplus(Value x) { return if_positive(x, x, constant_like(x, 0)) + log(exp(if_positive(x, -x, x)) + 1); }

Tensor log_probabilities(Emitter& emit, const Tensor& x, int axis) {
  const Dims order = with_axis_last(x.order(), axis);
  return Tensor::stored_as(log_softmax(emit.value(x, order)), order);
}

Tensor probabilities(Emitter& emit, const Tensor& x, int axis) {
  const Tensor logarithms = log_probabilities(emit, x, axis);
  return Tensor::stored_as(exp(logarithms.data()), logarithms.order());
}

std::vector<Operator> activation_operators() {
  using C = const Call&;
  return {
      {"Relu", rectified},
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
      {"Swish", [](C c) { return each(c, [&](Value x) { return x * sigmoid(x * c.number("alpha", 1)); }); }},
      {"Softsign", [](C c) { return each(c, [](Value x) { return x / (if_positive(x, x, -x) + 1); }); }},
      {"Sinh", [](C c) { return each(c, [](Value x) { return (exp_less_one(x) - exp_less_one(-x)) * 0.5; }); }},
      {"Cosh", [](C c) { return each(c, [](Value x) { return (exp(x) + exp(-x)) * 0.5; }); }},
      {"Log1p", [](C c) { return each(c, log_of_one_more); }},
      {"Expm1", [](C c) { return each(c, exp_less_one); }},
      {"Softmax", [](C c) { return Tensors{probabilities(c.emit(), c.input(0), softmax_axis(c))}; }},
      {"LogSoftmax", [](C c) { return Tensors{log_probabilities(c.emit(), c.input(0), softmax_axis(c))}; }},
  };
}

}  // namespace traind::onnx
