#pragma once

#include "worker/config/recipe.h"
#include "worker/device/machine.h"

namespace traind {

// What a job that configures itself may use of `machine`, which must outlive the result.
Resources resources_of(const v1::JobSpec& job, const Machine& machine);

}  // namespace traind
