#pragma once

#include "engine/ops/reduction.h"

namespace traind {

extern const OpDef kNormalize;

// (x - mean) / sqrt(variance + epsilon) * scale + shift. Every kind of norm is this and a choice of moments.
Value normalize(Value x, const Moments& moments, Value scale, Value shift, double epsilon);

// The same, for moments of the weights' shape that other norms use too. The gradient is one pass, which adds to the
// input's gradient as it goes; the pass through the moments is made once for all of them.
Value normalize_by_shared(Value x, const Moments& moments, Value scale, Value shift, double epsilon);

}  // namespace traind
