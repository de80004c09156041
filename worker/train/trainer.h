#pragma once

#include "engine/collectives/process_group.h"
#include "worker/link/reporter.h"
#include "worker/plan/planner.h"

namespace traind {

// Thrown before anything is trained, if the job no longer fits what the daemon has reserved and announced for it.
// A job that has timed itself for max_seconds throws it too, and then the plan has its new spec.
struct PlanChanged : std::runtime_error {
  explicit PlanChanged(v1::Plan new_plan)
      : std::runtime_error("the job's plan has changed"), plan(std::move(new_plan)) {}

  v1::Plan plan;
};

// Trains until the job ends or is suspended, and logs to standard error. When it returns or throws, `reporter` has been
// sent everything. A checkpoint that was reported stays whole whatever happens later.
// Each rank of `group` makes this call. They keep in step, and only the first logs the job's course and saves.
internal::Finished train_job(const internal::TrainTask& task, int cores, Reporter& reporter, ProcessGroup group = {});

}  // namespace traind
