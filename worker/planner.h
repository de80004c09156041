#pragma once

#include "engine/runtime/state.h"
#include "worker/machine.h"
#include "worker/spec/recipe.h"

namespace traind {

// A phase's programs, which take turns in one arena.
struct PhasePrograms {
  ProgramPlan training;
  std::optional<ProgramPlan> evaluation;
};

// Adds the state that the programs name to `table`.
PhasePrograms plan_programs(const Recipe& recipe, const Phase& phase, const Target& target, StateTable& table);

// Whether the arena is handed back before the phase at `index` takes its own.
bool releases_arena(const Recipe& recipe, size_t index);

// The memory and work of every phase. Leaves the job's state in `table`. Takes no device memory.
v1::Plan plan_recipe(const Recipe& recipe, const Machine& machine, StateTable& table);

// Resolves the spec, checks its data and weights, and plans it. Throws what a user must be told to refuse the job.
v1::Plan plan_job(const internal::PlanTask& task, int cores);

}  // namespace traind
