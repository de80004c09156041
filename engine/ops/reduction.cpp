#include "engine/ops/reduction.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"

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

Values sum_gradient(const Application& op, const Values& dy) { return {broadcast(dy[0], op.inputs[0].shape())}; }

Values max_gradient(const Application& op, const Values& dy) {
  const Value is_max = equal(op.inputs[0], op.outputs[0]);
  return {is_max * (dy[0] / sum(is_max, dy[0].shape()))};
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
  return x.shape() == result ? x : apply(kSum, {x}, Reduce{Reduction::kSum, result});
}

Value mean(Value x, const Shape& result) { return sum(x, result) / reduced_count(x, result); }

Value max(Value x, const Shape& result) { return apply(kMax, {x}, Reduce{Reduction::kMax, result}); }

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
