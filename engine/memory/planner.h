#pragma once

#include "engine/memory/recompute/search.h"

namespace traind {

// Plans one graph for any budget. All its plans run the same kernels on the same values, and differ only in which
// launches they repeat. Each is a pure function of the graph, the target, the options and the budget.
class ProgramPlanner {
 public:
  // `target` must outlive this. Reads no budget from `options`.
  ProgramPlanner(Graph graph, const Target& target, const PlanOptions& options = {});
  ProgramPlanner(const ProgramPlanner&) = delete;

  // Repeats nothing.
  const ProgramPlan& fastest();
  const ProgramPlan& smallest();

  // The fastest plan that it finds for an arena of at most `bytes`; else the smallest.
  ProgramPlan within(int64_t bytes);

  // Ever smaller peaks of live bytes, from the fastest plan's to the smallest's, and what each costs.
  const std::vector<recompute::Choice>& descent();

 private:
  std::optional<ProgramPlan> try_within(recompute::Choice start, int64_t bytes);
  ProgramPlan finish(const recompute::Choice& choice);

  const Target& target_;
  const PlanOptions options_;
  const Program program_;
  recompute::Timeline timeline_;
  std::vector<recompute::Choice> descent_;
  std::optional<ProgramPlan> fastest_;
  std::optional<ProgramPlan> smallest_;
};

}  // namespace traind
