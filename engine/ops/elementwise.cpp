#include "engine/ops/elementwise.h"

#include <numbers>

#include "base/error.h"
#include "engine/ops/integer.h"

namespace traind {
namespace {

const Elementwise& attributes_of(const std::any& attributes) { return std::any_cast<const Elementwise&>(attributes); }

Types infer_broadcast(const Types& inputs, const std::any& /*attributes*/) {
  const Shape shape = common_shape(inputs);
  return {{common_float_type(inputs), shape}};
}

Types infer_select(const Types& inputs, const std::any& /*attributes*/) {
  const DType dtype = inputs[1].dtype;
  if (inputs[2].dtype != dtype) refuse("the two choices must have one type");
  return {{dtype, common_shape(inputs)}};
}

Types infer_stated(const Types& inputs, const std::any& attributes) {
  const TensorType& result = attributes_of(attributes).result;
  if (result.dtype == DType::kU8 && (inputs.empty() || inputs[0].dtype != DType::kU8)) {
    refuse("the result must be floating-point or i32, not {}", to_string(result));
  }
  if (!inputs.empty() && !broadcasts_to(inputs[0].shape, result.shape)) {
    refuse("the input does not broadcast to {}", to_string(result.shape));
  }
  return {result};
}

using GradientRule = decltype(OpDef::gradient);

constexpr OpDef arithmetic(std::string_view name, GradientRule gradient = nullptr) {
  return {.name = name, .kind = OpKind::kElementwise, .infer = infer_broadcast, .gradient = gradient};
}

Value where_positive(Value condition, Value x) {
  const Value zero = constant_like(x, 0);
  return select(greater(condition, zero), x, zero);
}

constexpr OpDef kConstant{
    .name = "constant",
    .kind = OpKind::kElementwise,
    .infer = infer_stated,
    .describe = [](const std::any& attributes) { return fmt::format("{}", attributes_of(attributes).constant); },
};
constexpr OpDef kIota{.name = "iota", .kind = OpKind::kElementwise, .infer = infer_stated};
constexpr OpDef kConvert{
    .name = "convert",
    .kind = OpKind::kElementwise,
    .infer = infer_stated,
    .gradient = [](const Application& op, const Values& dy) { return Values{cast(dy[0], op.inputs[0].dtype())}; },
};

constexpr OpDef kExp =
    arithmetic("exp", [](const Application& op, const Values& dy) { return Values{dy[0] * op.outputs[0]}; });
constexpr OpDef kLog =
    arithmetic("log", [](const Application& op, const Values& dy) { return Values{dy[0] / op.inputs[0]}; });
constexpr OpDef kSqrt =
    arithmetic("sqrt", [](const Application& op, const Values& dy) { return Values{dy[0] / op.outputs[0] * 0.5}; });
constexpr OpDef kSin = arithmetic("sin", [](const Application& op, const Values& dy) {
  return Values{dy[0] * sin(op.inputs[0] + std::numbers::pi / 2)};
});
constexpr OpDef kCos =
    arithmetic("cos", [](const Application& op, const Values& dy) { return Values{-(dy[0] * sin(op.inputs[0]))}; });
constexpr OpDef kFloor = arithmetic("floor");
// The mask comes from the output, which the next layer keeps anyway.
constexpr OpDef kRelu = arithmetic(
    "relu", [](const Application& op, const Values& dy) { return Values{where_positive(op.outputs[0], dy[0])}; });

constexpr OpDef kSigmoid = arithmetic("sigmoid", [](const Application& op, const Values& dy) {
  const Value y = op.outputs[0];
  return Values{dy[0] * (y * (1.0 - y))};
});
constexpr OpDef kSiluGradient = arithmetic("silu_gradient", no_gradient);
constexpr OpDef kSilu = arithmetic("silu", [](const Application& op, const Values& dy) {
  return Values{apply(kSiluGradient, {op.inputs[0], dy[0]}, Elementwise{ScalarOp::kSiluGradient})};
});
constexpr OpDef kGeluGradient = arithmetic("gelu_gradient", no_gradient);
constexpr OpDef kGelu = arithmetic("gelu", [](const Application& op, const Values& dy) {
  return Values{apply(kGeluGradient, {op.inputs[0], dy[0]}, Elementwise{ScalarOp::kGeluGradient})};
});
constexpr OpDef kRandom = arithmetic("random");

constexpr OpDef kAdd = arithmetic("add", [](const Application&, const Values& dy) { return Values{dy[0], dy[0]}; });
constexpr OpDef kSubtract =
    arithmetic("subtract", [](const Application&, const Values& dy) { return Values{dy[0], -dy[0]}; });
constexpr OpDef kMultiply = arithmetic("multiply", [](const Application& op, const Values& dy) {
  return Values{dy[0] * op.inputs[1], dy[0] * op.inputs[0]};
});
constexpr OpDef kDivide = arithmetic("divide", [](const Application& op, const Values& dy) {
  const Value scaled = dy[0] / op.inputs[1];
  return Values{scaled, -(scaled * op.outputs[0])};
});

constexpr OpDef kGreater = arithmetic("greater");
constexpr OpDef kEqual = arithmetic("equal");

Values select_gradient(const Application& op, const Values& dy) {
  const Value zero = constant_like(dy[0], 0);
  return {{}, select(op.inputs[0], dy[0], zero), select(op.inputs[0], zero, dy[0])};
}

constexpr OpDef kSelect{
    .name = "select", .kind = OpKind::kElementwise, .infer = infer_select, .gradient = select_gradient};

Value binary(const OpDef& op, ScalarOp for_floats, ScalarOp for_integers, Value a, Value b) {
  return a.dtype() == DType::kI32 ? integer_op(for_integers, a, b) : apply(op, {a, b}, Elementwise{for_floats});
}

}  // namespace

Value constant(Graph& graph, double value, DType dtype) {
  if (dtype == DType::kI32 && !is_small_integer(value)) return large_integer(graph, value);
  return graph.add(kConstant, {}, Elementwise{ScalarOp::kConstant, value, {dtype, {}}}).front();
}

Value constant_like(Value like, double value) { return constant(like.graph(), value, like.dtype()); }

Value iota(Graph& graph, int64_t count, DType dtype) {
  if (dtype == DType::kI32) {
    if (count > kExactInFloat) refuse("a range of integers can have at most {} elements, not {}", kExactInFloat, count);
    return cast(iota(graph, count), dtype);
  }
  return graph.add(kIota, {}, Elementwise{.scalar = ScalarOp::kIndex, .result = {dtype, {count}}}).front();
}

Value convert(Value x, const TensorType& type) {
  if ((x.dtype() == DType::kI32) != (type.dtype == DType::kI32)) x = integer_cast(x, type.dtype);
  return x.type() == type ? x : apply(kConvert, {x}, Elementwise{.scalar = ScalarOp::kCopy, .result = type});
}

Value copy(Value x) { return apply(kConvert, {x}, Elementwise{.scalar = ScalarOp::kCopy, .result = x.type()}); }
Value cast(Value x, DType dtype) { return convert(x, {dtype, x.shape()}); }
Value broadcast(Value x, const Shape& shape) { return convert(x, {x.dtype(), shape}); }

Value exp(Value x) { return apply(kExp, {x}, Elementwise{ScalarOp::kExp}); }
Value log(Value x) { return apply(kLog, {x}, Elementwise{ScalarOp::kLog}); }
Value sqrt(Value x) { return apply(kSqrt, {x}, Elementwise{ScalarOp::kSqrt}); }
Value sin(Value x) { return apply(kSin, {x}, Elementwise{ScalarOp::kSin}); }
Value cos(Value x) { return apply(kCos, {x}, Elementwise{ScalarOp::kCos}); }
Value floor(Value x) { return apply(kFloor, {x}, Elementwise{ScalarOp::kFloor}); }
Value relu(Value x) { return apply(kRelu, {x, constant_like(x, 0)}, Elementwise{ScalarOp::kMaximum}); }
Value sigmoid(Value x) { return apply(kSigmoid, {x}, Elementwise{ScalarOp::kSigmoid}); }
Value silu(Value x) { return apply(kSilu, {x}, Elementwise{ScalarOp::kSilu}); }
Value gelu(Value x) { return apply(kGelu, {x}, Elementwise{ScalarOp::kGelu}); }

Value random_uniform(Value key, Value counter) {
  return apply(kRandom, {key, counter}, Elementwise{ScalarOp::kRandom});
}

Value operator+(Value a, Value b) { return binary(kAdd, ScalarOp::kAdd, ScalarOp::kIntegerAdd, a, b); }
Value operator-(Value a, Value b) { return binary(kSubtract, ScalarOp::kSubtract, ScalarOp::kIntegerSubtract, a, b); }
Value operator*(Value a, Value b) { return binary(kMultiply, ScalarOp::kMultiply, ScalarOp::kIntegerMultiply, a, b); }
Value operator/(Value a, Value b) { return binary(kDivide, ScalarOp::kDivide, ScalarOp::kIntegerDivide, a, b); }

Value greater(Value a, Value b) { return binary(kGreater, ScalarOp::kGreater, ScalarOp::kIntegerGreater, a, b); }
Value equal(Value a, Value b) { return binary(kEqual, ScalarOp::kEqual, ScalarOp::kIntegerEqual, a, b); }

Value nonzero(Value condition) {
  if (!is_float(condition.dtype())) condition = cast(condition, DType::kF32);
  return 1.0 - equal(condition, constant_like(condition, 0));
}

Value select(Value condition, Value if_true, Value if_false) {
  if (!is_float(condition.dtype())) condition = cast(condition, DType::kF32);
  return apply(kSelect, {condition, if_true, if_false}, Elementwise{ScalarOp::kSelect});
}

Shape common_shape(const Types& inputs) {
  Shape shape;
  for (const TensorType& input : inputs) {
    const std::optional<Shape> joint = broadcast_shapes(shape, input.shape);
    if (!joint) refuse("the shapes do not broadcast");
    shape = *joint;
  }
  return shape;
}

DType common_float_type(const Types& inputs) {
  const DType dtype = inputs.front().dtype;
  if (!is_float(dtype) || std::ranges::any_of(inputs, [&](const TensorType& type) { return type.dtype != dtype; })) {
    refuse("the inputs must have one floating-point type");
  }
  return dtype;
}

}  // namespace traind
