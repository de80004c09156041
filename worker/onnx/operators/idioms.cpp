// Exporters spell out what the engine has one op for. Each function here is given the last node of such a group, looks
// back through values that have been imported already, and returns nothing if they are something else.

#include <cmath>
#include <numbers>

#include "engine/ops/elementwise.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

using Match = std::optional<Tensor>;

// The exporters round their constants to fp32.
bool is_close(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }

// If one input of a binary call is a single number, returns the other input with that number as its factor.
std::optional<Scaled> beside_number(const Call& call) {
  for (const size_t input : {0, 1}) {
    const Tensor& number = call.input(1 - input);
    if (number.uniform() && broadcasts_to(number.shape(), call.input(input).shape())) {
      return Scaled{call, input, *number.uniform()};
    }
  }
  return std::nullopt;
}

Value times(Value x, double factor) { return is_close(factor, 1) ? x : x * factor; }

// factor * function(slope * x), where the function is x times a gate.
Tensor gated(const Call& call, const Tensor& x, Value (*function)(Value), double slope, double factor) {
  const auto emit = [&](const Values& y) { return times(function(times(y[0], slope)), factor / slope); };
  return call.emit().map({.emit = emit}, {x});
}

// x sigmoid(a x) and x (1 + erf(a x)), with factors anywhere.
Match gated_activation(const Call& last) {
  Scaled outer{last, 0};
  std::optional<Call> product = last;
  if (const std::optional<Scaled> inner = beside_number(last)) {
    outer = unscaled(last, inner->input);
    outer.factor *= inner->factor;
    product = outer.source("Mul");
  }
  if (!product) return {};
  for (const size_t side : {0, 1}) {
    const Scaled x = unscaled(*product, side);
    const Scaled gate = unscaled(*product, 1 - side);
    const std::optional<Call> sum = gate.source("Add");
    const std::optional<Scaled> term = sum ? beside_number(*sum) : std::nullopt;
    const std::optional<Call> erf = term && term->factor == 1 ? term->source("Erf") : std::nullopt;
    const std::optional<Call> function = erf ? erf : gate.source("Sigmoid");
    if (!function) continue;
    const Scaled argument = unscaled(*function, 0);
    if (!argument.tensor().is_same(x.tensor())) continue;
    const double factor = outer.factor * x.factor * gate.factor;
    return erf ? gated(last, x.tensor(), gelu, argument.factor * std::numbers::sqrt2, 2 * factor)
               : gated(last, x.tensor(), silu, argument.factor, factor);
  }
  return {};
}

// log(softmax(x)), log(sigmoid(x)) and log(1 - sigmoid(x)), which would be infinite once a probability rounds to 0.
// The exporters write the binary cross-entropy with logits so.
Match log_probability_of(const Call& last) {
  if (const std::optional<Call> softmax = last.source(0, "Softmax")) {
    const Tensor& x = softmax->input(0);
    return log_probabilities(last.emit(), x, x.axis(softmax->integer("axis", -1)));
  }
  const std::optional<Call> rest = last.source(0, "Sub");
  const bool is_rest = rest && rest->input(0).uniform() == 1.0 && rest->input(1).shape() == last.input(0).shape();
  const std::optional<Call> gate = is_rest ? rest->source(1, "Sigmoid") : last.source(0, "Sigmoid");
  if (!gate) return {};
  return last.emit().map({.emit = [&](const Values& x) { return -softplus(is_rest ? x[0] : -x[0]); }},
                         {gate->input(0)});
}

// The axes of a mean that keeps them.
Integers axes_of_mean(const std::optional<Call>& mean) {
  return mean && mean->integer("keepdims", 1) == 1 ? mean->list("axes", 1) : Integers();
}

// (x - mean) / sqrt(mean of the squares of that + epsilon) * scale + shift, as opsets before 17 have a layer norm.
Match layer_norm_of(const Call& last) {
  const std::optional<Call> product = last.source(0, "Mul");
  const std::optional<Call> quotient = product ? product->source(0, "Div") : std::nullopt;
  const std::optional<Call> centring = quotient ? quotient->source(0, "Sub") : std::nullopt;
  const std::optional<Call> root = centring ? quotient->source(1, "Sqrt") : std::nullopt;
  const std::optional<Call> sum = root ? root->source(0, "Add") : std::nullopt;
  const std::optional<Scaled> guarded = sum ? beside_number(*sum) : std::nullopt;
  const std::optional<Call> variance = guarded ? guarded->source("ReduceMean") : std::nullopt;
  const std::optional<Call> square = variance ? variance->source(0, "Pow") : std::nullopt;
  if (!square || square->input(1).uniform() != 2.0 || !square->input(0).is_same(quotient->input(0))) return {};

  const Tensor& x = centring->input(0);
  const std::optional<Call> mean = centring->source(1, "ReduceMean");
  const Integers axes = axes_of_mean(mean);
  const auto is_weight = [&](const Tensor& y) { return broadcasts_to(y.shape(), x.shape()) && y.rank() < x.rank(); };
  if (axes.empty() || axes != axes_of_mean(variance) || !mean->input(0).is_same(x) || !is_weight(product->input(1)) ||
      !is_weight(last.input(1))) {
    return {};
  }
  return normalized(last.emit(), x, axes, product->input(1), last.input(1), guarded->factor);
}

// An instance norm between reshapes to [samples, groups, rest] and back, which would move the channels.
Match group_norm_of(const Call& last) {
  const std::optional<Call> norm = last.source(0, "InstanceNormalization");
  const std::optional<Call> grouping = norm ? norm->source(0, "Reshape") : std::nullopt;
  if (!grouping) return {};
  const Tensor& x = grouping->input(0);
  const Shape& groups = norm->input(0).shape();
  if (!std::ranges::equal(last.input(1).integers(), x.shape()) || x.rank() < 2 || groups[0] != x.shape()[0] ||
      x.shape()[1] % groups[1] != 0) {
    return {};
  }
  return group_normalized(last.emit(), x, groups[1], norm->input(1), norm->input(2), norm->number("epsilon", 1e-5));
}

}  // namespace

Scaled unscaled(const Call& call, size_t input) {
  for (Scaled result{call, input};;) {
    if (result.tensor().element() != Element::kFloat) return result;
    const std::optional<Call> product = result.source("Mul");
    const std::optional<Call> step = product ? product : result.source("Div");
    const std::optional<Scaled> inner = step ? beside_number(*step) : std::nullopt;
    if (!inner || (!product && inner->input == 1) || inner->factor == 0) return result;
    result = {*step, inner->input, result.factor * (product ? inner->factor : 1 / inner->factor)};
  }
}

std::optional<Tensor> recognise_idiom(const Call& call) {
  const std::string& type = call.operation().type;
  if (type == "Mul") return gated_activation(call);
  if (type == "MatMul") return recognise_attention(call);
  if (type == "Log") return log_probability_of(call);
  if (type == "Add") return layer_norm_of(call);
  if (type == "Reshape") return group_norm_of(call);
  return {};
}

}  // namespace traind::onnx
