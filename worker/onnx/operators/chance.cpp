// The operators that draw random numbers. A draw depends on the sample's key and the name of the node's result.

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "engine/nn/dropout.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

bool is_training(const Call& call) { return call.emit().network().mode == Mode::kTraining; }

Scope scope_of(const Call& call) { return Scope(call.emit().network()) / call.operation().outputs[0]; }

double checked_rate(double rate) {
  if (std::isnan(rate) || rate < 0 || rate >= 1) {
    refuse("the share that is dropped must be at least 0 and below 1, not {}", rate);
  }
  return rate;
}

Tensor dropped(const Call& call, const Tensor& x, double rate) {
  const int64_t count = x.shape().count();
  const int64_t samples = call.emit().network().sample_keys.shape()[0];
  const int64_t rows = count % samples == 0 ? samples : 1;
  const Value data = reshape(call.emit().value(x), {rows, count / rows});
  return Tensor::computed(dropout(scope_of(call), data, checked_rate(rate)), x.shape(), x.order());
}

Tensors drop_out(const Call& call) {
  const Tensor& x = call.input(0);
  if (dropout_rate(call) > 0) return {dropped_out(call, x)};
  return {x, Tensor::constant(Element::kBoolean, x.shape(), {1})};
}

// A graph with its own loss may need its draws in validation, as a masked autoencoder does. In any other they would be
// noise that its author meant for training alone.
Value draws(const Call& call, const Shape& shape, std::string_view part = "draws") {
  if (!call.importer().module().has_loss() || !call.emit().network().sample_keys) {
    refuse("it would draw in validation too, which is supported only in a graph with an output named {:?}",
           kLossOutput);
  }
  if (shape.count() == 0) refuse("it has no elements to draw");
  return uniform_draws(scope_of(call) / part, shape);
}

Tensor uniform(const Call& call, const Shape& shape) {
  const double low = call.number("low", 0);
  return Tensor::stored_as(draws(call, shape) * (call.number("high", 1) - low) + low, natural_order(shape.rank()));
}

// By the Box-Muller transform.
Tensor normal(const Call& call, const Shape& shape) {
  const Value radius = sqrt(log(1.0 - draws(call, shape, "radius")) * -2);
  const Value standard = radius * cos(draws(call, shape, "angle") * (2 * std::numbers::pi));
  return Tensor::stored_as(standard * call.number("scale", 1) + call.number("mean", 0), natural_order(shape.rank()));
}

Shape stated_shape(const Call& call) { return shape_of(call.attribute("shape").integers()); }

// Evaluation gets the expected value, which undoes stochastic depth as it does dropout.
Tensors bernoulli(const Call& call) {
  const Tensor& chance = call.input(0);
  if (!chance.uniform()) refuse("it is supported only with one probability for all elements");
  if (!is_training(call) || chance.uniform() == 0.0) return {chance};
  const auto is_kept = [](const Values& x) { return greater(x[0], constant_like(x[0], 0)); };
  return {call.emit().map({.emit = is_kept}, {dropped(call, chance, 1 - *chance.uniform())})};
}

}  // namespace

double dropout_rate(const Call& dropout) {
  const double rate = dropout.input(1, 0.5).at(0);
  return is_training(dropout) && dropout.input(2, 0).at(0) != 0 ? checked_rate(rate) : 0;
}

Tensor dropped_out(const Call& dropout, const Tensor& x) { return dropped(dropout, x, dropout_rate(dropout)); }

std::vector<Operator> chance_operators() {
  using C = const Call&;
  return {
      {"Dropout", drop_out, {1, 2}},
      {"Bernoulli", bernoulli, {0}},
      {"RandomUniform", [](C c) { return Tensors{uniform(c, stated_shape(c))}; }},
      {"RandomUniformLike", [](C c) { return Tensors{uniform(c, c.input(0).shape())}; }, {}, {0}},
      {"RandomNormal", [](C c) { return Tensors{normal(c, stated_shape(c))}; }},
      {"RandomNormalLike", [](C c) { return Tensors{normal(c, c.input(0).shape())}; }, {}, {0}},
  };
}

}  // namespace traind::onnx
