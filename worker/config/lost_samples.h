#pragma once

#include "worker/config/recipe.h"

namespace traind {

// Throws if a job that was accepted has skipped too many files. It may skip 1% of them, as at submit. However small its
// sets are, it may also lose one sample beside the files that it was accepted without.
void check_lost_samples(const Recipe& recipe, ErrorCode code);

}  // namespace traind
