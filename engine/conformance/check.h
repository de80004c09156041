#pragma once

// Each check throws an Error that names the first value that is wrong.

#include "engine/backends/reference/error_bounds.h"
#include "engine/conformance/trial.h"

namespace traind::conformance {

// What two correct back ends may differ by in fp32, as a share of a tensor's largest magnitude: room for the order of a
// few thousand additions.
constexpr double kFp32Tolerance = 1e-5;

void compare(const Results& actual, const Results& expected, double tolerance);

// Runs the case in fp32 on `backend`, once as training would and once with guard bytes, and compares with `trusted`.
void check_fp32(const Case& subject, Backend& backend, Backend& trusted);

// Runs the case in bf16 or fp16 in the same two ways. Each launch is held to its error_bounds() from the inputs that it
// really had, so that no launch's rounding is an allowance for the next.
void check_16_bits(const Case& subject, Backend& backend, DType precision, reference::Rounding rounding);

// Compares the gradients with central differences along seeded directions, in fp64 on the reference back end.
void check_gradients(const Case& subject);

}  // namespace traind::conformance
