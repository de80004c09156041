#include <cmath>
#include <limits>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/stop_gradient.h"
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
  const bool reduces_all = axes.empty() && call.integer("noop_with_empty_axes", 0) == 0;
  const std::vector<bool> is_reduced = reduces_all ? std::vector(x.rank(), true) : axes_among(x, axes);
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

Tensor running_sums_of_constant(const Tensor& x, int axis, bool is_reversed, bool is_exclusive) {
  const int64_t extent = x.shape()[axis];
  const int64_t inner = count_between(x.shape(), axis + 1, x.rank());
  const int64_t count = constant_count(x.shape());
  Numbers sums(count);
  for (int64_t done = 0; done < count; ++done) {
    const int64_t index = is_reversed ? count - 1 - done : done;
    const int64_t before = is_reversed ? index + inner : index - inner;
    const bool is_first = done / inner % extent == 0;
    sums[index] = (is_first ? 0 : sums[before] + (is_exclusive ? x.at(before) : 0)) + (is_exclusive ? 0 : x.at(index));
  }
  return Tensor::constant(x.element(), x.shape(), std::move(sums));
}

// CumSum, as a product with a triangular matrix of ones.
Tensors running_sums(const Call& call) {
  Emitter& emit = call.emit();
  const Tensor& x = call.input(0);
  const int axis = x.axis(call.input(1).reshaped({}).integers()[0]);
  const bool is_reversed = call.integer("reverse", 0) == 1;
  const bool is_exclusive = call.integer("exclusive", 0) == 1;
  if (x.is_constant()) return {running_sums_of_constant(x, axis, is_reversed, is_exclusive)};
  const int64_t extent = x.shape()[axis];
  const Value places = iota(emit.network().graph, extent);
  const Value own = reshape(places, {extent, 1});
  const Value distance = is_reversed ? places - own : own - places;
  const Value is_summed = greater(distance, constant_like(distance, is_exclusive ? 0 : -1));
  if (x.element() == Element::kFloat) return {emit.mix(x, axis, is_summed)};
  // A matrix product would round integers.
  const Dims order = with_axis_last(x.order(), axis);
  const Value rows = reshape(emit.value(x, order), {x.shape().count() / extent, 1, extent});
  const Value terms = select(is_summed, rows, constant_like(rows, 0));
  return {Tensor::computed(sum(terms, per_row(terms.shape())), x.shape(), order, x.element())};
}

Value least(Value x, const Shape& result) { return -max(-x, result); }
Value sum_of_squares(Value x, const Shape& result) { return sum(x * x, result); }
Value sum_of_magnitudes(Value x, const Shape& result) {
  const Value zero = constant_like(x, 0);
  return sum(x * cast(greater(x, zero) - greater(zero, x), x.dtype()), result);
}

// As in PyTorch, a vector of zeros has no gradient, where the root's would be infinite.
Value length(Value x, const Shape& result) {
  const Value squares = sum_of_squares(x, result);
  return select(squares, sqrt(select(squares, squares, constant_like(x, 1))), constant_like(x, 0));
}

Value log_of_sum(Value x, const Shape& result) { return log(sum(x, result)); }

// The peak that is taken out is kept finite, so that terms of -inf count for nothing.
Value log_of_exponentials(Value x, const Shape& result) {
  const Value highest = stop_gradient(max(x, result));
  const Value peak = select(equal(highest * 0, constant_like(x, 0)), highest, constant_like(x, 0));
  return log(sum(exp(x - peak), result)) + peak;
}

Tensors scaled_to_unit_norm(const Call& call) {
  const Tensor& x = call.input(0);
  const int64_t p = call.integer("p", 2);
  if (p != 1 && p != 2) refuse("p must be 1 or 2, not {}", p);
  const Shape shape = with_extent(x.shape(), x.axis(call.integer("axis", -1)), 1);
  const Tensor norms = reduced(call.emit(), x, shape, p == 1 ? sum_of_magnitudes : length);
  const auto divide = [](const Values& y) { return y[0] / select(y[1], y[1], constant_like(y[1], 1)); };
  return {call.emit().map({.emit = divide}, {x, norms})};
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
      {"ReduceLogSum", [](C c) { return reduce(c, log_of_sum); }, {1}},
      {"ReduceLogSumExp", [](C c) { return reduce(c, log_of_exponentials); }, {1}},
      {"LpNormalization", scaled_to_unit_norm},
      {"CumSum", running_sums, {1}},
      {"GlobalAveragePool", [](C c) { return pool_globally(c, mean); }},
      {"GlobalMaxPool", [](C c) { return pool_globally(c, max); }},
  };
}

}  // namespace traind::onnx
