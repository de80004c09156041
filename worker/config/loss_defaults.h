#pragma once

// A job's `loss`, and the scale of the targets that it is taken on.

#include "worker/config/catalog.h"
#include "worker/config/recipe.h"

namespace traind {

// Fills in `loss`, and drops or refuses the keys that it does not read.
void resolve_loss(v1::JobSpec& job, const TaskDef& task, Warnings& warnings);

// The next two come after the rest of `model` and `data`. They measure the first phase's training samples, and record
// the result in the spec, so that resolving it again reads nothing.

// Turns loss.class_weights into a list with a number for each output.
void resolve_class_weights(v1::JobSpec& job, const TaskDef& task, Catalog& catalog);

// Gives data.target_mean and target_std a number for each output if the job standardises its targets.
void resolve_target_scale(Recipe& recipe, const TaskDef& task, Catalog& catalog, const Locations& locations);

// The most host memory that those lists take, in a spec's copies and in its JSON.
int64_t output_list_bytes(const v1::JobSpec& job);

}  // namespace traind
