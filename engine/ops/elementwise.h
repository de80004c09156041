#pragma once

// Operands broadcast as in NumPy, and must share one type. It is floating-point, though constants, iota(), the four
// operators, comparisons and select() also take i32. That is exact, and its division truncates. A boolean is a float
// that is 0 or 1.

#include "engine/graph/graph.h"
#include "engine/ops/scalar.h"

namespace traind {

// The attributes of every op of kind kElementwise.
struct Elementwise {
  ScalarOp scalar;
  double constant = 0;
  TensorType result;  // The result's type, for ops whose inputs do not determine it.
};

// A scalar that is compiled into the kernels that use it. What changes from step to step must be an input or a state.
Value constant(Graph& graph, double value, DType dtype = DType::kF32);
Value constant_like(Value like, double value);

// 0, 1, ..., count - 1.
Value iota(Graph& graph, int64_t count, DType dtype = DType::kF32);

// From any type to a floating-point one, or to i32, which truncates and saturates.
Value cast(Value x, DType dtype);
Value broadcast(Value x, const Shape& shape);
// Casts and broadcasts in one op.
Value convert(Value x, const TensorType& type);

// A copy that is part of a concat is written straight into its slice, where its other readers then find it.
Value copy(Value x);

Value exp(Value x);
Value log(Value x);
Value sqrt(Value x);
Value sin(Value x);
Value cos(Value x);
Value floor(Value x);
Value relu(Value x);
Value sigmoid(Value x);
Value silu(Value x);
Value gelu(Value x);

// Uniform in [0, 1), and a pure function of its operands, so it can be derived again. The result can be the next key.
Value random_uniform(Value key, Value counter);

Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator/(Value a, Value b);
inline Value operator+(Value a, double b) { return a + constant_like(a, b); }
inline Value operator-(Value a, double b) { return a - constant_like(a, b); }
inline Value operator-(double a, Value b) { return constant_like(b, a) - b; }
inline Value operator*(Value a, double b) { return a * constant_like(a, b); }
inline Value operator/(Value a, double b) { return a / constant_like(a, b); }
inline Value operator/(double a, Value b) { return constant_like(b, a) / b; }
inline Value operator-(Value x) { return x * -1.0; }

// Comparisons give 1 where they hold, else 0. Those of integers are f32.
Value greater(Value a, Value b);
Value equal(Value a, Value b);

// These two take a condition of any type, which holds where it is not 0.
Value nonzero(Value condition);
Value select(Value condition, Value if_true, Value if_false);

// For the shape rules of ops: the one floating-point type of all `inputs`, or a refusal.
DType common_float_type(const Types& inputs);
// The shape that all `inputs` broadcast to, or a refusal.
Shape common_shape(const Types& inputs);

}  // namespace traind
