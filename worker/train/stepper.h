#pragma once

#include <deque>

#include "engine/runtime/executor.h"
#include "engine/training/index_faults.h"
#include "worker/config/graphs.h"

namespace traind {

// Runs the programs that were planned from step_graphs.
class Stepper {
 public:
  struct Result {
    float loss;
    float lr;
    // The same on every rank.
    std::optional<IndexFault> fault;
  };

  Stepper(const Phase& phase, const std::vector<ProgramPlan>& programs, State& state, Arena& arena, int rank = 0);

  // Starts a step, which may return before it is done. `on_slice` is called as each part of the batch is handed over.
  // The batch must lie in the back end's pinned memory, and stay unchanged until wait_for_uploads() has returned.
  template <typename OnSlice>
  Ticket queue(const Batch& batch, int32_t steps_before, const OnSlice& on_slice) {
    Ticket ticket{};
    for (size_t index = 0; index < executors_.size(); ++index) {
      for (int64_t run = 0; run < runs_per_step(phase_, index); ++run) {
        ticket = with_inputs(index, run, batch, steps_before).run();
        on_slice();
      }
    }
    return ticket;
  }

  void wait_for_uploads();

  // Waits for one of the last kRunsKept steps.
  Result result(Ticket ticket) const;

  // The executor of a program, with the inputs of one of its runs written.
  Executor& with_inputs(size_t index, int64_t run, const Batch& batch, int32_t steps_before);

 private:
  const Phase& phase_;
  int rank_;
  // For ports::kSampleNumbers. Empty if the programs check no indices.
  std::vector<float> sample_numbers_;
  std::deque<Executor> executors_;
};

}  // namespace traind
