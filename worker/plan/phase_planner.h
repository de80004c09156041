#pragma once

#include <deque>

#include "engine/memory/planner.h"
#include "worker/plan/footprint.h"
#include "worker/plan/planner.h"

namespace traind {

// Plans a phase's programs, which take turns in one arena, for any size of it.
class PhasePlanner {
 public:
  // Adds the state that the programs name to `table`. `target` must outlive this.
  PhasePlanner(const Recipe& recipe, const Phase& phase, const Target& target, StateTable& table);

  // What the phase holds with its fastest programs, after a phase that held `before`. Only the arena depends on a
  // budget: the reserve for each kernel has room for repeats.
  Demand demand(const Demand& before);

  int64_t least_arena_bytes();

  // The fastest that fit; else the smallest.
  PhasePrograms within(int64_t arena_bytes);

  // That of a step or, with a micro_batch, of a slice. Null in a job of 0 steps.
  ProgramPlanner* main_program() { return training_count_ > 0 ? &programs_.front() : nullptr; }

 private:
  std::deque<ProgramPlanner> programs_;  // Those that train, then those that validate.
  size_t training_count_ = 0;
  int64_t graph_nodes_ = 0;
  int64_t data_bytes_;
  int64_t classes_;
  int ranks_;
};

}  // namespace traind
