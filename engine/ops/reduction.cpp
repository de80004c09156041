#include "engine/ops/reduction.h"

#include <functional>
#include <numeric>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/integer.h"
#include "engine/ops/pooling.h"
#include "engine/ops/view.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

Types infer_reduction(const Types& inputs, const std::any& attributes) {
  const auto& [reduction, result] = std::any_cast<const Reduce&>(attributes);
  if (!broadcasts_to(result, inputs[0].shape)) refuse("the input cannot be reduced to {}", to_string(result));
  return Types(reduction == Reduction::kMoments ? 2 : 1, {common_float_type(inputs), result});
}

double reduced_count(Value x, const Shape& result) {
  return static_cast<double>(x.shape().count()) / static_cast<double>(result.count());
}

bool is_integer_reduction(Value x, const Shape& result) {
  return x.dtype() == DType::kI32 && broadcasts_to(result, x.shape());
}

Values sum_gradient(const Application& op, const Values& dy) { return {broadcast(dy[0], op.inputs[0].shape())}; }

// `x` is [outer, candidates, inner] and `dy` is [outer, 1, inner]. Each round of pools keeps its winners' places.
Value route_to_winners(Value x, Value dy) {
  const int64_t candidates = x.shape()[1];
  if (candidates == 1) return dy;
  const int64_t taps = std::min(candidates, kMostPoolTaps);
  const Window window = Window::over(x.shape(), taps, taps, ceil_div(round_up(candidates, taps) - candidates, 2), 1);
  const Values pooled = x.graph().add(kMaxPool, {x}, window);
  return apply(kMaxPoolGradient, {route_to_winners(pooled[0], dy), pooled[1]}, window);
}

// The winners are found anew, and not by comparing with the result: an input that is derived again, or stored in 16
// bits, no longer has the value that won.
Values max_gradient(const Application& op, const Values& dy) {
  const Shape& shape = op.inputs[0].shape();
  const Dims strides = Layout::dense(dy[0].shape()).strides_over(shape);
  const auto is_reduced = [&](int axis) { return strides[axis] == 0 && shape[axis] > 1; };
  // The kept axes among the reduced ones move ahead of them.
  std::vector<int64_t> axes(shape.rank());
  std::iota(axes.begin(), axes.end(), 0);
  const auto inner = std::find_if(axes.rbegin(), axes.rend(), is_reduced).base();
  std::stable_partition(axes.begin(), inner, std::not_fn(is_reduced));
  const int64_t width = std::accumulate(inner, axes.end(), int64_t{1}, [&](int64_t n, int a) { return n * shape[a]; });

  const Dims order(axes);
  const Value x = permute(op.inputs[0], order);
  const int64_t rows = dy[0].shape().count() / width;
  const Value dx =
      route_to_winners(reshape(x, {rows, shape.count() / rows / width, width}), reshape(dy[0], {rows, 1, width}));
  return {permute(reshape(dx, x.shape()), inverse_order(order))};
}

Values moments_gradient(const Application& op, const Values& dy) {
  const Value x = op.inputs[0];
  const double count = reduced_count(x, op.outputs[0].shape());
  const auto scaled = [&](Value gradient, double factor) { return gradient ? gradient * factor : constant_like(x, 0); };
  const Value offset = scaled(dy[0], 1 / count);
  const Value slope = scaled(dy[1], 2 / count);
  return {(x - op.outputs[0]) * slope + offset};
}

constexpr OpDef kSum{.name = "sum", .kind = OpKind::kReduction, .infer = infer_reduction, .gradient = sum_gradient};
constexpr OpDef kMax{.name = "max", .kind = OpKind::kReduction, .infer = infer_reduction, .gradient = max_gradient};
constexpr OpDef kMoments{
    .name = "moments", .kind = OpKind::kReduction, .infer = infer_reduction, .gradient = moments_gradient};

}  // namespace

Value sum(Value x, const Shape& result) {
  if (x.shape() == result) return x;
  return is_integer_reduction(x, result) ? integer_sum(x, result) : apply(kSum, {x}, Reduce{Reduction::kSum, result});
}

Value mean(Value x, const Shape& result) { return sum(x, result) / reduced_count(x, result); }

Value max(Value x, const Shape& result) {
  return is_integer_reduction(x, result) ? integer_max(x, result) : apply(kMax, {x}, Reduce{Reduction::kMax, result});
}

Moments moments(Value x, const Shape& result) {
  const Values outputs = x.graph().add(kMoments, {x}, Reduce{Reduction::kMoments, result});
  return {outputs[0], outputs[1]};
}

Shape per_row(Shape shape) {
  if (shape.rank() == 0) refuse("a scalar has no axis to reduce over");
  shape.back() = 1;
  return shape;
}

Shape per_sample_and_channel(Shape shape) {
  for (int axis = 1; axis < shape.rank() - 1; ++axis) shape[axis] = 1;
  return shape;
}

}  // namespace traind
