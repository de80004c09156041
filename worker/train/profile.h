#pragma once

#include "worker/link/reporter.h"

namespace traind {

// Times one training step on fresh weights and generated data. Plans first, has `reporter` reserve that much, and only
// then takes memory.
v1::Profile profile(const internal::ProfileTask& task, int cores, Reporter& reporter);

}  // namespace traind
