#pragma once

// What a job's steps launch and move, and how long a roofline says that they take. docs/gpu.md has the method.

#include "engine/backends/gpu/known_devices.h"
#include "engine/backends/gpu/step_counts.h"
#include "worker/plan/planner.h"

namespace traind {

// The time of kernels that run one after another.
double roofline_seconds(std::span<const gpu::KernelCount> kernels, const gpu::Peaks& peaks);

// Sets the phase's kernels and moved bytes and, on a GPU whose peaks are known, its estimated times.
void estimate_phase(const Phase& phase, const PhasePrograms& programs, const Machine& machine, v1::PhasePlan& plan);

// The time of the steps after `first_step` and their validations, from the times of the plan's phases.
double estimate_job_seconds(const Recipe& recipe, const v1::Plan& plan, int64_t first_step);

}  // namespace traind
