#pragma once

// A job's task, and the parts of its spec that follow from the task's record.

#include "engine/training/steps.h"
#include "worker/config/fields.h"

namespace traind {

inline constexpr double kDefaultOverlap = 0.5;

// The field that the job's task learns, if the spec and the model leave only one task. Otherwise it is empty, and the
// data decides.
std::string_view requested_target(const v1::JobSpec& job, const Model& model);

// Sets `task` to the first that the job can have and whose target `train` has, or refuses the job.
const TaskDef& resolve_task(v1::JobSpec& job, const Model& model, const DatasetInfo& train);

// The task of a resolved spec. A stored one may not name it, and then its loss and its model tell.
const TaskDef& task_of(const v1::JobSpec& job, const Model& model);

// Fills in `validation`, once the model's outputs are known. `step` is null if nothing is validated.
void resolve_validation(v1::JobSpec& job, const Model& model, const StepConfig* step, Warnings& warnings);

// Refuses a metric that is the same for any weights, and so could not choose among checkpoints.
void check_metric_can_vary(const v1::JobSpec& job, const TaskDef& task);

}  // namespace traind
