#pragma once

#include "engine/ops/reduction.h"

namespace traind {

extern const OpDef kNormalize;

// (x - mean) / sqrt(variance + epsilon) * scale + shift. Every kind of norm is this and a choice of moments.
Value normalize(Value x, const Moments& moments, Value scale, Value shift, double epsilon);

// Like normalize(), for moments that have the weights' shape and that other norms use too. The gradient is one pass,
// which adds to the input's gradient as it goes. The gradient through the moments is computed once for all the norms.
Value normalize_by_shared(Value x, const Moments& moments, Value scale, Value shift, double epsilon);

}  // namespace traind
