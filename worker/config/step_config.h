#pragma once

// From a spec to what the engine builds its graphs from.

#include "engine/training/steps.h"
#include "worker/config/feeds.h"

namespace traind {

// Only those that the spec sets.
ModelOptions model_options(const v1::ModelSpec& model);
Freezing freezing_of(const v1::ModelSpec& model);
TargetScale target_scale_of(const v1::JobSpec& job);
OptimizerOptions optimizer_options(const v1::OptimizerSpec& optimizer);

// For `phase.micro_batch` samples at a time: those of `feed`, or else unlabelled floats that need no more preparation.
StepConfig step_config(const PhaseSettings& phase, const Feed& feed);
StepConfig step_config(const PhaseSettings& phase);

}  // namespace traind
