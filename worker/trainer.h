#pragma once

#include "worker/planner.h"
#include "worker/reporter.h"

namespace traind {

// Trains until the job ends or is suspended, and logs to standard error. When it returns or throws, `reporter` has been
// sent everything. A checkpoint that was reported stays whole whatever happens later.
internal::Finished train_job(const internal::TrainTask& task, int cores, Reporter& reporter);

}  // namespace traind
