#pragma once

// What the builders of elementwise.h and reduction.h do when they are given i32.

#include "engine/graph/graph.h"
#include "engine/ops/scalar.h"

namespace traind {

// fp32 holds every whole number up to this magnitude.
constexpr int64_t kExactInFloat = 1 << 24;

// Whether the number is whole, and at most kExactInFloat in magnitude. Only such an i32 is a single constant.
bool is_small_integer(double value);

// Any other i32, from small ones. Refuses a number that is not an i32.
Value large_integer(Graph& graph, double value);

// Either `x` or the result is i32, but not both.
Value integer_cast(Value x, DType dtype);

// `op` is kIntegerAdd or one of the ops after it.
Value integer_op(ScalarOp op, Value a, Value b);

// These reduce the integers' digits, which floats hold exactly.
Value integer_sum(Value x, const Shape& result);
Value integer_max(Value x, const Shape& result);

// 1 where the node is integer arithmetic whose result wrapped, else 0. Unset if the node cannot wrap.
Value overflows(Graph& graph, const Node& node);

}  // namespace traind
