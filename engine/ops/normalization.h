#pragma once

#include "engine/ops/reduction.h"

namespace traind {

// (x - mean) / sqrt(variance + epsilon) * scale + shift. Every kind of norm is this and a choice of moments.
Value normalize(Value x, const Moments& moments, Value scale, Value shift, double epsilon);

}  // namespace traind
