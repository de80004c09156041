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
Value sign(Value x) { return cast(greater(x, zero(x)) - greater(zero(x), x), x.dtype()); }

// The remainder with the sign of `a`, and that with the sign of `b`.
Value truncated_remainder(Value a, Value b) {
  const Value quotient = a / b;
  return a - (is_float(a.dtype()) ? floor(quotient * sign(quotient)) * sign(quotient) : quotient) * b;
}

Value floored_remainder(Value a, Value b) {
  const Value rest = truncated_remainder(a, b);
  return rest + select(greater(zero(a), sign(rest) * sign(b)), b, zero(b));
}

Tensors modulo(const Call& call) {
  if (call.integer("fmod", 0) == 1) {
    return formula(
        call, 2, [](X x) { return std::fmod(x[0], x[1]); }, [](V x) { return truncated_remainder(x[0], x[1]); });
  }
  return formula(
      call, 2, [](X x) { return x[0] - std::floor(x[0] / x[1]) * x[1]; },
      [](V x) { return floored_remainder(x[0], x[1]); });
}

// A half goes to the even neighbour.
Value rounded(Value x) {
  const Value below = floor(x);
  const Value half = constant_like(x, 0.5);
  return below + select(equal(x - below, half), below - floor(below * 0.5) * 2, greater(x - below, half));
}

Value whole_power(Value x, int64_t exponent) {
  if (exponent < 0) return 1.0 / whole_power(x, -exponent);
  if (exponent < 2) return exponent == 0 ? constant_like(x, 1) : x;
  const Value root = whole_power(x, exponent / 2);
  return exponent % 2 == 0 ? root * root : root * root * x;
}

// A negative base has a power only where the exponent is whole, and its sign is then the cosine's. A base of 0 is kept
// from the logarithm, whose gradient would make NaN of a focal loss's term that has reached 0.
Value any_power(Value base, Value exponent) {
  const Value one = constant_like(base, 1);
  const Value magnitude = exp(log(select(base, base * sign(base), one)) * exponent);
  const Value at_zero = select(greater(exponent, zero(base)), zero(base), one / equal(exponent, zero(base)));
  return select(base, magnitude * select(greater(zero(base), base), cos(exponent * std::numbers::pi), one), at_zero);
}

Tensors power(const Call& call) {
  const std::optional<double> exponent = call.input(1).uniform();
  const Element element = call.input(0).element();
  const auto emit = [exponent, element](V x) {
    if (exponent && *exponent == std::round(*exponent) && std::abs(*exponent) < 64) return whole_power(x[0], *exponent);
    const Value base = cast(x[0], DType::kF32);
    if (exponent == 0.5) return sqrt(base);
    const Value result = any_power(base, cast(x[1], DType::kF32));
    return element == Element::kInteger ? rounded(result) : result;
  };
  return {call.emit().map({[](X x) { return std::pow(x[0], x[1]); }, emit, element}, {call.input(0), call.input(1)})};
}

Tensor converted(const Call& call, Element element) {
  const Tensor& x = call.input(0);
  if (element == x.element() || (x.element() == Element::kBoolean) || (element == Element::kFloat))
    return x.as(element);
  if (element == Element::kInteger)
    return formula(call, 1, [](X y) { return y[0]; }, [](V y) { return y[0]; }, element)[0];
  return truth(call, 1, [](X y) -> double { return y[0] != 0; }, [](V y) { return 1.0 - equal(y[0], zero(y[0])); })[0];
}

Tensors is_infinite(const Call& call) {
  const auto is = [&](std::string_view attribute, double infinity) {
    return call.integer(attribute, 1) == 0 ? Tensor::scalar(0).as(Element::kBoolean)
                                           : call.emit().equal(call.input(0), Tensor::scalar(infinity));
  };
  const Tensor positive = is("detect_positive", INFINITY);
  return {call.emit().expand(call.emit().add(positive, is("detect_negative", -INFINITY)), call.input(0).shape())};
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
      {"Div", [](C c) { return formula(c, 2, [](X x) { return x[0] / x[1]; }, [](V x) { return x[0] / x[1]; }); }},
      {.type = "Mod", .lower = modulo, .folded = {0, 1}},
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
      {"Cos", [](C c) { return formula(c, 1, [](X x) { return std::cos(x[0]); }, [](V x) { return cos(x[0]); }); }},
      {.type = "Floor",
       .lower =
           [](C c) { return formula(c, 1, [](X x) { return std::floor(x[0]); }, [](V x) { return floor(x[0]); }); },
       .folded = {0}},
      {.type = "Ceil",
       .lower =
           [](C c) { return formula(c, 1, [](X x) { return std::ceil(x[0]); }, [](V x) { return -floor(-x[0]); }); },
       .folded = {0}},
      {.type = "Round",
       .lower =
           [](C c) {
             return formula(c, 1, [](X x) { return std::nearbyint(x[0]); }, [](V x) { return rounded(x[0]); });
           },
       .folded = {0}},

      {"Equal", [](C c) { return Tensors{c.emit().equal(c.input(0), c.input(1))}; }},
      {"Greater", [](C c) { return Tensors{c.emit().greater(c.input(0), c.input(1))}; }},
      {"Less", [](C c) { return Tensors{c.emit().greater(c.input(1), c.input(0))}; }},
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
      {"Xor",
       [](C c) {
         return truth(c, 2, [](X x) -> double { return x[0] != x[1]; }, [](V x) { return 1.0 - equal(x[0], x[1]); });
       }},
      {"IsInf", is_infinite},
      {"Where", [](C c) { return Tensors{c.emit().select(c.input(0), c.input(1), c.input(2))}; }},

      {"Cast", cast_to},
      {"CastLike", [](C c) { return Tensors{converted(c, c.input(1).element())}; }, {}, {1}},
  };
}

}  // namespace traind::onnx
