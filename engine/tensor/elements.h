#pragma once

// Single elements of any type in host memory. For tests, checks and the reference back end: too slow for kernels.

#include <cstddef>

#include "engine/tensor/type.h"

namespace traind {

double load_element(DType dtype, const std::byte* from);

// Floating-point types round to nearest, ties to even, and overflow to infinity.
void store_element(DType dtype, double value, std::byte* to);

}  // namespace traind
