#pragma once

#include "engine/runtime/state.h"
#include "worker/config/recipe.h"
#include "worker/device/machine.h"

namespace traind {

// A phase's programs, which take turns in one arena.
struct PhasePrograms {
  // One for each of step_graphs. None in a job of 0 steps.
  std::vector<ProgramPlan> training;
  std::optional<ProgramPlan> evaluation;
  // For a last batch that is short, where padding would change the loss.
  std::optional<ProgramPlan> short_evaluation;
};

// Those of the phase at `index`, as `plan` counts them. Adds the state that they name to `table`.
PhasePrograms plan_programs(const Recipe& recipe, const v1::Plan& plan, size_t index, const Machine& machine,
                            StateTable& table);

// Whether the arena is handed back before the phase at `index` takes its own.
bool releases_arena(const Recipe& recipe, size_t index);

// How much a plan tells: what fits, also the smallest budget and the estimates, or also what PlanTask.details asks for.
enum class PlanDepth { kFit, kMinimum, kDetails };

// The memory and work of every phase. Leaves the job's state in `table`. Takes no device memory.
// `first_programs` receives what plan_programs would give for the first phase, which saves planning that again.
v1::Plan plan_recipe(const Recipe& recipe, const Machine& machine, StateTable& table, PlanDepth depth,
                     std::optional<PhasePrograms>* first_programs = nullptr);

// Resolves the spec, checks its data and weights, and plans it. Throws what a user must be told to refuse the job.
v1::Plan plan_job(const internal::PlanTask& task, int cores);

}  // namespace traind
