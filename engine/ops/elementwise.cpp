#include "engine/ops/elementwise.h"

#include <numbers>

#include "base/error.h"

namespace traind {
namespace {

const Elementwise& attributes_of(const std::any& attributes) { return std::any_cast<const Elementwise&>(attributes); }

Types infer_broadcast(const Types& inputs, const std::any& /*attributes*/) {
  Shape shape;
  for (const TensorType& input : inputs) {
    const std::optional<Shape> joint = broadcast_shapes(shape, input.shape);
    if (!joint) refuse("the shapes do not broadcast");
    shape = *joint;
  }
  return {{common_float_type(inputs), shape}};
}

Types infer_stated(const Types& inputs, const std::any& attributes) {
  const TensorType& result = attributes_of(attributes).result;
  if (!is_float(result.dtype)) refuse("the result must be floating-point, not {}", to_string(result));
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
constexpr OpDef kSelect = arithmetic("select", [](const Application& op, const Values& dy) {
  const Value zero = constant_like(dy[0], 0);
  return Values{{}, select(op.inputs[0], dy[0], zero), select(op.inputs[0], zero, dy[0])};
});

}  // namespace

Value constant(Graph& graph, double value, DType dtype) {
  return graph.add(kConstant, {}, Elementwise{ScalarOp::kConstant, value, {dtype, {}}}).front();
}

Value constant_like(Value like, double value) { return constant(like.graph(), value, like.dtype()); }

Value iota(Graph& graph, int64_t count, DType dtype) {
  return graph.add(kIota, {}, Elementwise{.scalar = ScalarOp::kIndex, .result = {dtype, {count}}}).front();
}

Value convert(Value x, const TensorType& type) {
  return x.type() == type ? x : apply(kConvert, {x}, Elementwise{.scalar = ScalarOp::kCopy, .result = type});
}

Value copy(Value x) { return apply(kConvert, {x}, Elementwise{.scalar = ScalarOp::kCopy, .result = x.type()}); }
Value cast(Value x, DType dtype) { return convert(x, {dtype, x.shape()}); }
Value broadcast(Value x, const Shape& shape) { return convert(x, {x.dtype(), shape}); }

Value exp(Value x) { return apply(kExp, {x}, Elementwise{ScalarOp::kExp}); }
Value log(Value x) { return apply(kLog, {x}, Elementwise{ScalarOp::kLog}); }
Value sqrt(Value x) { return apply(kSqrt, {x}, Elementwise{ScalarOp::kSqrt}); }
Value sin(Value x) { return apply(kSin, {x}, Elementwise{ScalarOp::kSin}); }
Value relu(Value x) { return apply(kRelu, {x, constant_like(x, 0)}, Elementwise{ScalarOp::kMaximum}); }
Value sigmoid(Value x) { return apply(kSigmoid, {x}, Elementwise{ScalarOp::kSigmoid}); }
Value silu(Value x) { return apply(kSilu, {x}, Elementwise{ScalarOp::kSilu}); }
Value gelu(Value x) { return apply(kGelu, {x}, Elementwise{ScalarOp::kGelu}); }

Value random_uniform(Value key, Value counter) {
  return apply(kRandom, {key, counter}, Elementwise{ScalarOp::kRandom});
}

Value operator+(Value a, Value b) { return apply(kAdd, {a, b}, Elementwise{ScalarOp::kAdd}); }
Value operator-(Value a, Value b) { return apply(kSubtract, {a, b}, Elementwise{ScalarOp::kSubtract}); }
Value operator*(Value a, Value b) { return apply(kMultiply, {a, b}, Elementwise{ScalarOp::kMultiply}); }
Value operator/(Value a, Value b) { return apply(kDivide, {a, b}, Elementwise{ScalarOp::kDivide}); }

Value greater(Value a, Value b) { return apply(kGreater, {a, b}, Elementwise{ScalarOp::kGreater}); }
Value equal(Value a, Value b) { return apply(kEqual, {a, b}, Elementwise{ScalarOp::kEqual}); }

Value select(Value condition, Value if_true, Value if_false) {
  return apply(kSelect, {condition, if_true, if_false}, Elementwise{ScalarOp::kSelect});
}

DType common_float_type(const Types& inputs) {
  const DType dtype = inputs.front().dtype;
  if (!is_float(dtype) || std::ranges::any_of(inputs, [&](const TensorType& type) { return type.dtype != dtype; })) {
    refuse("the inputs must have one floating-point type");
  }
  return dtype;
}

}  // namespace traind
