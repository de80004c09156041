#include <cmath>
#include <limits>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

using Reducer = Value (*)(Value x, const Shape& result);

// What a reduction does to constants.
struct Accumulator {
  double start = 0;
  double (*step)(double total, double next) = nullptr;
};

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Shape with_ones(Shape shape, const std::vector<bool>& reduced) {
  for (int axis = 0; axis < shape.rank(); ++axis) shape[axis] = reduced[axis] ? 1 : shape[axis];
  return shape;
}

Tensor accumulated(const Tensor& x, const Shape& shape, const Accumulator& accumulator) {
  Numbers totals(constant_count(shape), accumulator.start);
  Numbers places(totals.size());
  for (size_t index = 0; index < places.size(); ++index) places[index] = index;
  const Tensor targets = Tensor::constant(Element::kInteger, shape, places)
                             .walked(x.shape(), Layout::dense(shape).strides_over(x.shape()));
  for (int64_t index = 0; index < constant_count(x.shape()); ++index) {
    double& total = totals[static_cast<size_t>(targets.at(index))];
    total = accumulator.step(total, x.at(index));
  }
  return Tensor::constant(x.element(), shape, std::move(totals));
}

Tensor reduced(Emitter& emit, const Tensor& x, const Shape& shape, Reducer reducer) {
  if (reducer == nullptr) refuse("it is supported only on constants, such as sizes");
  return Tensor::stored_as(reducer(emit.value(x), permuted(shape, x.order())), x.order(), x.element());
}

Tensors reduce(const Call& call, Reducer reducer, const Accumulator& accumulator = {}) {
  const Tensor& x = call.input(0);
  const Integers axes = call.list("axes", 1);
  if (axes.empty() && call.integer("noop_with_empty_axes", 0) == 1) return {x};
  const std::vector<bool> is_reduced = axes.empty() ? std::vector(x.rank(), true) : axes_among(x, axes);
  const Shape shape = with_ones(x.shape(), is_reduced);
  const Tensor result = x.is_constant() && accumulator.step != nullptr ? accumulated(x, shape, accumulator)
                                                                       : reduced(call.emit(), x, shape, reducer);
  Shape kept;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!is_reduced[axis] || call.integer("keepdims", 1) == 1) kept.push_back(shape[axis]);
  }
  return {result.reshaped(kept)};
}

Tensors pool_globally(const Call& call, Reducer reducer) {
  const Tensor& x = call.input(0);
  Shape shape = x.shape();
  for (int axis = x.axis(2); axis < x.rank(); ++axis) shape[axis] = 1;
  return {reduced(call.emit(), x, shape, reducer)};
}

// CumSum, as a product with a triangular matrix of ones.
Tensors running_sums(const Call& call) {
  const Tensor& x = call.input(0);
  const int axis = x.axis(call.input(1).reshaped({}).integers()[0]);
  const int64_t extent = x.shape()[axis];
  const Value places = iota(call.emit().network().graph, extent);
  const Value own = reshape(places, {extent, 1});
  const Value distance = call.integer("reverse", 0) == 1 ? places - own : own - places;
  const Value is_summed = greater(distance, constant_like(distance, call.integer("exclusive", 0) == 1 ? 0 : -1));
  return {call.emit().mix(x, axis, is_summed).as(x.element())};
}

Value least(Value x, const Shape& result) { return -max(-x, result); }
Value sum_of_squares(Value x, const Shape& result) { return sum(x * x, result); }
Value sum_of_magnitudes(Value x, const Shape& result) {
  const Value zero = constant_like(x, 0);
  return sum(x * (greater(x, zero) - greater(zero, x)), result);
}

// As in PyTorch, a vector of zeros has no gradient, where the root's would be infinite.
Value length(Value x, const Shape& result) {
  const Value squares = sum_of_squares(x, result);
  return select(squares, sqrt(select(squares, squares, constant_like(x, 1))), constant_like(x, 0));
}

}  // namespace

std::vector<Operator> reduction_operators() {
  using C = const Call&;
  return {
      {"ReduceSum", [](C c) { return reduce(c, sum, {0, [](double a, double b) { return a + b; }}); }, {1}},
      {"ReduceProd", [](C c) { return reduce(c, nullptr, {1, [](double a, double b) { return a * b; }}); }, {0, 1}},
      {"ReduceMax",
       [](C c) { return reduce(c, max, {-kInfinity, [](double a, double b) { return std::max(a, b); }}); },
       {1}},
      {"ReduceMin",
       [](C c) { return reduce(c, least, {kInfinity, [](double a, double b) { return std::min(a, b); }}); },
       {1}},
      {"ReduceMean", [](C c) { return reduce(c, mean); }, {1}},
      {"ReduceSumSquare", [](C c) { return reduce(c, sum_of_squares); }, {1}},
      {"ReduceL1", [](C c) { return reduce(c, sum_of_magnitudes); }, {1}},
      {"ReduceL2", [](C c) { return reduce(c, length); }, {1}},
      {"CumSum", running_sums, {1}},
      {"GlobalAveragePool", [](C c) { return pool_globally(c, mean); }},
      {"GlobalMaxPool", [](C c) { return pool_globally(c, max); }},
  };
}

}  // namespace traind::onnx
