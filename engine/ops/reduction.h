#pragma once

// A reduction is given the shape of its result, which must broadcast to the input's: it is broadcasting in reverse.
// So sum(x, {}) adds everything, and moments(x, {channels}) gives the statistics of a batch norm.

#include "engine/graph/graph.h"
#include "engine/ops/scalar.h"

namespace traind {

// The attributes of every op of kind kReduction.
struct Reduce {
  Reduction reduction;
  Shape result;
};

struct Moments {
  Value mean;
  Value variance;  // Biased: divided by the count.
};

// sum() and max() also take i32, and are then exact.
Value sum(Value x, const Shape& result);
Value mean(Value x, const Shape& result);
// The first of equal maxima gets the gradient.
Value max(Value x, const Shape& result);
Moments moments(Value x, const Shape& result);

// `shape` with 1 as its last extent: the result of reducing over the last axis.
Shape per_row(Shape shape);

// N,...,C with 1 for every extent in between.
Shape per_sample_and_channel(Shape shape);

}  // namespace traind
