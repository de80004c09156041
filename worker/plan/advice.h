#pragma once

// What a user can do about a phase's memory.

#include "worker/plan/phase_planner.h"

namespace traind {

// Finds the largest batches with which a phase fits a budget. Each answer has been planned, and is within 2% or so of
// the largest.
class BatchFinder {
 public:
  // `before` is what the phase before held, and `table` is the job's state. The references must outlive this.
  BatchFinder(const Recipe& recipe, const Phase& phase, const Machine& machine, const StateTable& table,
              const Demand& before, const v1::PhasePlan& plan);

  // Both give 0 if not even one sample fits. The first is without a micro_batch.
  int64_t largest_batch(int64_t budget) const;
  int64_t largest_micro_batch(int64_t budget) const;

 private:
  template <typename Resize>
  int64_t search(int64_t budget, int64_t most, Resize resize) const;
  std::optional<int64_t> least_bytes(const Phase& resized) const;

  const Recipe& recipe_;
  const Phase& phase_;
  const Machine& machine_;
  const StateTable& table_;
  const Demand before_;
  const v1::PhasePlan& plan_;
};

// "batch 104 would fit, or micro_batch 96".
std::string suggest_batches(const BatchFinder& finder, int64_t budget);

void list_largest_tensors(const ProgramPlan& program, v1::PhasePlan& plan);

// Needs the plan's bytes, min_bytes among them.
void list_tradeoffs(ProgramPlanner& program, v1::PhasePlan& plan);

}  // namespace traind
