#pragma once

// Ops that move no data where they can avoid it: their results share memory with their inputs.

#include "engine/graph/graph.h"

namespace traind {

struct Slice {
  int axis;
  int64_t begin;
  int64_t length;
};

extern const OpDef kReshape;  // Attributes: the Shape.
extern const OpDef kSlice;    // Attributes: a Slice.

Value reshape(Value x, const Shape& shape);

// Axis i of the result is axis order[i] of `x`.
Value permute(Value x, const Dims& order);
inline Value transpose(Value matrix) { return permute(matrix, {1, 0}); }

// The dims, or the shape, after permute(); and the order that undoes it.
Dims permuted(const Dims& dims, const Dims& order);
Dims inverse_order(const Dims& order);

Value slice(Value x, int axis, int64_t begin, int64_t length);

// Splits into equal slices. Their gradients are joined by one concat, where separate slices would each pad and add.
Values split(Value x, int axis, int parts);

// The attribute of the op, of kind kConcat, is the axis as an int.
Value concat(const Values& parts, int axis);

// The part of `whole` that slice() would give.
Layout slice(Layout whole, int axis, int64_t begin, int64_t length);

}  // namespace traind
