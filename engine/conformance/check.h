#pragma once

// Each check throws an Error that names the first value that is wrong.

#include "engine/conformance/trial.h"

namespace traind::conformance {

// What two correct back ends may differ by, as a share of a tensor's largest magnitude.
double tolerance(DType precision);

void compare(const Results& actual, const Results& expected, double tolerance);

// Runs the case on `backend`, once as training would and once with guard bytes, and compares with `trusted`.
void check_backend(const Case& subject, Backend& backend, DType precision, Backend& trusted, DType trusted_precision);

// Compares the gradients with central differences along seeded directions, in fp64 on the reference back end.
void check_gradients(const Case& subject);

}  // namespace traind::conformance
