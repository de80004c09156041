#pragma once

#include "engine/conformance/trial.h"

namespace traind::conformance {

// A convolution of one to three axes, with any stride, dilation, padding and groups.
Case random_convolution(uint64_t seed);

}  // namespace traind::conformance
