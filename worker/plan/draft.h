#pragma once

#include "traind/internal/worker.pb.h"

namespace traind {

// Drafts a short job for the folder or file in the task's data.train, and plans it. What the task's spec sets is kept,
// and an empty model.weights asks for none.
v1::Plan plan_draft(const internal::PlanTask& task, int cores);

}  // namespace traind
