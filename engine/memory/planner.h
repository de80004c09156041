#pragma once

#include "engine/memory/recompute/search.h"

namespace traind {

// Plans one graph for any budget. All its plans run the same kernels on the same values, and differ only in which
// launches they recompute (activation checkpointing). A plan is a pure function of the planner's arguments.
class ProgramPlanner {
 public:
  // `target` must outlive the planner. `options.arena_budget` is ignored.
  ProgramPlanner(Graph graph, const Target& target, const PlanOptions& options = {});
  ProgramPlanner(const ProgramPlanner&) = delete;

  // The plan with no recomputation.
  const ProgramPlan& fastest();
  const ProgramPlan& smallest();

  // The fastest plan found for an arena of at most `bytes`, or the smallest plan if none fits.
  ProgramPlan within(int64_t bytes);

  // Recomputation choices and their costs, by decreasing peak, from the fastest plan's to the smallest's.
  const std::vector<recompute::Choice>& descent();

 private:
  std::optional<ProgramPlan> try_within(recompute::Choice start, int64_t bytes);
  ProgramPlan finish(const recompute::Choice& choice, bool batches = true);

  const Target& target_;
  const PlanOptions options_;
  const Program program_;
  recompute::Timeline timeline_;
  std::vector<recompute::Choice> descent_;
  std::optional<ProgramPlan> fastest_;
  std::optional<ProgramPlan> smallest_;
};

}  // namespace traind
