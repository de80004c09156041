// The elementwise operators that shape arithmetic uses too, so all of them fold.

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

using Fold = decltype(Formula::fold);
using Emit = Value (*)(const Values&);
using X = const double*;
using V = const Values&;

Tensors formula(const Call& call, size_t operands, Fold fold, Emit emit, std::optional<Element> result = {}) {
  Tensors inputs;
  while (inputs.size() < operands) inputs.push_back(call.input(inputs.size()));
  return {call.emit().map({fold, emit, result}, inputs)};
}

Tensors truth(const Call& call, size_t operands, Fold fold, Emit emit) {
  return formula(call, operands, fold, emit, Element::kBoolean);
}

// Applies an operator that the engine has no op for, and that therefore works only on constants.
Tensors folded(const Call& call, size_t operands, Fold fold) {
  return formula(call, operands, fold, [](V) -> Value { refuse("it is supported only on constants, such as sizes"); });
}

// Applies a binary formula over any number of inputs, from left to right.
Tensor chained(const Call& call, Fold fold, Emit emit) {
  const Tensors inputs = call.inputs();
  Tensor result = inputs[0];
  for (const Tensor& next : std::span(inputs).subspan(1)) result = call.emit().map({fold, emit}, {result, next});
  return result;
}

Tensor total(const Call& call) {
  return chained(call, [](X x) { return x[0] + x[1]; }, [](V x) { return x[0] + x[1]; });
}

Value zero(Value like) { return constant_like(like, 0); }
Value sign(Value x) { return greater(x, zero(x)) - greater(zero(x), x); }

Tensors divide(const Call& call) {
  const Fold fold = [](X x) { return x[0] / x[1]; };
  if (call.input(0).element() != Element::kFloat) return folded(call, 2, fold);
  return formula(call, 2, fold, [](V x) { return x[0] / x[1]; });
}

Tensors modulo(const Call& call) {
  if (call.integer("fmod", 0) == 1) return folded(call, 2, [](X x) { return std::fmod(x[0], x[1]); });
  return folded(call, 2, [](X x) { return x[0] - std::floor(x[0] / x[1]) * x[1]; });
}

Value whole_power(Value x, int64_t exponent) {
  if (exponent < 0) return 1.0 / whole_power(x, -exponent);
  if (exponent < 2) return exponent == 0 ? constant_like(x, 1) : x;
  const Value root = whole_power(x, exponent / 2);
  return exponent % 2 == 0 ? root * root : root * root * x;
}

Tensors power(const Call& call) {
  const std::optional<double> exponent = call.input(1).uniform();
  const auto emit = [exponent](V x) {
    if (exponent == 0.5) return sqrt(x[0]);
    if (exponent && *exponent == std::round(*exponent) && std::abs(*exponent) < 64) return whole_power(x[0], *exponent);
    // A negative base has a power only where the exponent is whole, and its sign is then the cosine's.
    const Value sign_of_power = sin(x[1] * std::numbers::pi + std::numbers::pi / 2);
    return exp(log(x[0] * sign(x[0])) * x[1]) *
           select(greater(zero(x[0]), x[0]), sign_of_power, constant_like(x[0], 1));
  };
  return {call.emit().map({[](X x) { return std::pow(x[0], x[1]); }, emit, call.input(0).element()},
                          {call.input(0), call.input(1)})};
}

Tensor converted(const Call& call, Element element) {
  const Tensor& x = call.input(0);
  if (element == x.element() || (x.element() == Element::kBoolean) || (element == Element::kFloat))
    return x.as(element);
  if (element == Element::kInteger) return folded(call, 1, [](X x) { return std::trunc(x[0]); })[0].as(element);
  return truth(call, 1, [](X x) -> double { return x[0] != 0; }, [](V x) { return 1.0 - equal(x[0], zero(x[0])); })[0];
}

Tensors cast_to(const Call& call) {
  const int64_t type = call.integer("to");
  const std::optional<Element> element = element_of(type);
  if (!element) refuse("ONNX's element type {} is not supported; export the model in float32", type);
  return {converted(call, *element)};
}

}  // namespace

std::vector<Operator> arithmetic_operators() {
  using C = const Call&;
  return {
      {"Add", [](C c) { return Tensors{c.emit().add(c.input(0), c.input(1))}; }},
      {"Sub", [](C c) { return formula(c, 2, [](X x) { return x[0] - x[1]; }, [](V x) { return x[0] - x[1]; }); }},
      {"Mul", [](C c) { return Tensors{c.emit().multiply(c.input(0), c.input(1))}; }},
      {"Div", divide},
      {"Mod", modulo, {0, 1}},
      {"Pow", power},
      {"Sum", [](C c) { return Tensors{total(c)}; }},
      {"Mean", [](C c) { return Tensors{c.emit().multiply(total(c), Tensor::scalar(1.0 / c.inputs().size()))}; }},
      {"Max",
       [](C c) {
         return Tensors{chained(
             c, [](X x) { return std::max(x[0], x[1]); }, [](V x) { return select(greater(x[1], x[0]), x[1], x[0]); })};
       }},
      {"Min",
       [](C c) {
         return Tensors{chained(
             c, [](X x) { return std::min(x[0], x[1]); }, [](V x) { return select(greater(x[0], x[1]), x[1], x[0]); })};
       }},

      {"Neg", [](C c) { return formula(c, 1, [](X x) { return -x[0]; }, [](V x) { return -x[0]; }); }},
      {"Abs",
       [](C c) { return formula(c, 1, [](X x) { return std::abs(x[0]); }, [](V x) { return x[0] * sign(x[0]); }); }},
      {"Sign",
       [](C c) {
         return formula(c, 1, [](X x) -> double { return (x[0] > 0) - (x[0] < 0); }, [](V x) { return sign(x[0]); });
       }},
      {"Reciprocal", [](C c) { return formula(c, 1, [](X x) { return 1 / x[0]; }, [](V x) { return 1.0 / x[0]; }); }},
      {"Sqrt", [](C c) { return formula(c, 1, [](X x) { return std::sqrt(x[0]); }, [](V x) { return sqrt(x[0]); }); }},
      {"Exp", [](C c) { return formula(c, 1, [](X x) { return std::exp(x[0]); }, [](V x) { return exp(x[0]); }); }},
      {"Log", [](C c) { return formula(c, 1, [](X x) { return std::log(x[0]); }, [](V x) { return log(x[0]); }); }},
      {"Sin", [](C c) { return formula(c, 1, [](X x) { return std::sin(x[0]); }, [](V x) { return sin(x[0]); }); }},
      {"Cos",
       [](C c) {
         return formula(c, 1, [](X x) { return std::cos(x[0]); }, [](V x) { return sin(x[0] + std::numbers::pi / 2); });
       }},
      {"Floor", [](C c) { return folded(c, 1, [](X x) { return std::floor(x[0]); }); }, {0}},
      {"Ceil", [](C c) { return folded(c, 1, [](X x) { return std::ceil(x[0]); }); }, {0}},
      {"Round", [](C c) { return folded(c, 1, [](X x) { return std::nearbyint(x[0]); }); }, {0}},

      {"Equal",
       [](C c) {
         return truth(c, 2, [](X x) -> double { return x[0] == x[1]; }, [](V x) { return equal(x[0], x[1]); });
       }},
      {"Greater",
       [](C c) {
         return truth(c, 2, [](X x) -> double { return x[0] > x[1]; }, [](V x) { return greater(x[0], x[1]); });
       }},
      {"Less",
       [](C c) {
         return truth(c, 2, [](X x) -> double { return x[0] < x[1]; }, [](V x) { return greater(x[1], x[0]); });
       }},
      {"GreaterOrEqual",
       [](C c) {
         return truth(c, 2, [](X x) -> double { return x[0] >= x[1]; }, [](V x) { return 1.0 - greater(x[1], x[0]); });
       }},
      {"LessOrEqual",
       [](C c) {
         return truth(c, 2, [](X x) -> double { return x[0] <= x[1]; }, [](V x) { return 1.0 - greater(x[0], x[1]); });
       }},
      {"IsNaN",
       [](C c) {
         return truth(
             c, 1, [](X x) -> double { return std::isnan(x[0]); }, [](V x) { return 1.0 - equal(x[0], x[0]); });
       }},
      {"Not", [](C c) { return truth(c, 1, [](X x) { return 1 - x[0]; }, [](V x) { return 1.0 - x[0]; }); }},
      {"And", [](C c) { return truth(c, 2, [](X x) { return x[0] * x[1]; }, [](V x) { return x[0] * x[1]; }); }},
      {"Or",
       [](C c) {
         return truth(c, 2, [](X x) { return std::max(x[0], x[1]); }, [](V x) { return select(x[0], x[0], x[1]); });
       }},
      {"Where",
       [](C c) {
         return formula(
             c, 3, [](X x) { return x[0] != 0 ? x[1] : x[2]; }, [](V x) { return select(x[0], x[1], x[2]); });
       }},

      {"Cast", cast_to},
      {"CastLike", [](C c) { return Tensors{converted(c, c.input(1).element())}; }, {}, {1}},
  };
}

}  // namespace traind::onnx
