#pragma once

#include "engine/conformance/trial.h"

namespace traind::conformance {

// A convolution of one to three axes, with any stride, dilation, padding and groups. `with_passes` gives its
// result and its input's gradient reductions by channel, and the memory that they need to join it.
Case random_convolution(uint64_t seed, bool with_passes = false);

}  // namespace traind::conformance
