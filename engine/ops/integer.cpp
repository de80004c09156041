#include "engine/ops/integer.h"

#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"

namespace traind {
namespace {

constexpr int kHalfBits = 16;
constexpr double kHalfBase = 1 << kHalfBits;

Types infer_cast(const Types& inputs, const std::any& attributes) {
  const DType dtype = std::any_cast<const Elementwise&>(attributes).result.dtype;
  if (dtype == DType::kU8) refuse("the result must be floating-point or i32, not u8");
  return {{dtype, inputs[0].shape}};
}

template <DType Result>
Types infer_binary(const Types& inputs, const std::any& /*attributes*/) {
  if (inputs[0].dtype != inputs[1].dtype) refuse("the inputs must have one type");
  return {{Result, common_shape(inputs)}};
}

template <DType Result>
constexpr OpDef binary(std::string_view name) {
  return {.name = name, .kind = OpKind::kElementwise, .infer = infer_binary<Result>};
}

constexpr OpDef kCast{.name = "integer_cast", .kind = OpKind::kElementwise, .infer = infer_cast};

// In the order of ScalarOp.
constexpr std::array kBinaryOps{
    binary<DType::kI32>("integer_add"),      binary<DType::kI32>("integer_subtract"),
    binary<DType::kI32>("integer_multiply"), binary<DType::kI32>("integer_divide"),
    binary<DType::kF32>("integer_greater"),  binary<DType::kF32>("integer_equal"),
};

Value as_float(Value x) { return cast(x, DType::kF32); }
Value as_integer(Value x) { return cast(x, DType::kI32); }

}  // namespace

bool is_small_integer(double value) { return value == std::trunc(value) && std::abs(value) <= kExactInFloat; }

Value large_integer(Graph& graph, double value) {
  using Limits = std::numeric_limits<int32_t>;
  if (value != std::trunc(value) || value < Limits::min() || value > Limits::max()) {
    refuse("{} is not an integer of 32 bits", value);
  }
  const double high = std::trunc(value / kHalfBase);
  return constant(graph, high, DType::kI32) * kHalfBase + (value - high * kHalfBase);
}

Value integer_cast(Value x, DType dtype) {
  const ScalarOp scalar = dtype == DType::kI32 ? ScalarOp::kToInteger : ScalarOp::kFromInteger;
  return apply(kCast, {x}, Elementwise{.scalar = scalar, .result = {dtype, {}}});
}

Value integer_op(ScalarOp op, Value a, Value b) {
  return apply(kBinaryOps.at(static_cast<int>(op) - static_cast<int>(ScalarOp::kIntegerAdd)), {a, b}, Elementwise{op});
}

// Each digit has its number's sign, and is so small that no sum of digits is rounded.
Value integer_sum(Value x, const Shape& result) {
  const int64_t terms = x.shape().count() / result.count();
  const int bits = std::min(std::countr_zero(std::bit_floor<uint64_t>(kExactInFloat / terms)), kHalfBits);
  if (2 * terms > kExactInFloat)
    refuse("a sum of integers can have at most {} terms, not {}", kExactInFloat / 2, terms);
  const double base = 1 << bits;
  Values sums;
  for (int done = bits; done < 32; done += bits) {
    const Value rest = x / base;
    sums.push_back(as_integer(sum(as_float(x - rest * base), result)));
    x = rest;
  }
  Value total = as_integer(sum(as_float(x), result));
  for (; !sums.empty(); sums.pop_back()) total = total * base + sums.back();
  return total;
}

Value integer_max(Value x, const Shape& result) {
  const Value high = x / kHalfBase;
  const Value highest = as_integer(max(as_float(high), result));
  const Value low = select(equal(high, highest), as_float(x - high * kHalfBase), constant(x.graph(), -kHalfBase));
  return highest * kHalfBase + as_integer(max(low, result));
}

// The same arithmetic on floats is near the true result, from which a wrapped one is a multiple of 2^32 away.
Value overflows(Graph& graph, const Node& node) {
  const auto* attributes = std::any_cast<Elementwise>(&node.attributes);
  if (attributes == nullptr) return {};
  const ScalarOp op = attributes->scalar;
  if (op != ScalarOp::kIntegerAdd && op != ScalarOp::kIntegerSubtract && op != ScalarOp::kIntegerMultiply) return {};
  const Value a = as_float({graph, node.inputs[0]});
  const Value b = as_float({graph, node.inputs[1]});
  const Value estimate = op == ScalarOp::kIntegerAdd ? a + b : op == ScalarOp::kIntegerSubtract ? a - b : a * b;
  const Value gap = estimate - as_float({graph, node.outputs[0]});
  return greater(gap * gap, constant(graph, 0x1p60));
}

}  // namespace traind
