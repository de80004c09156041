#include "worker/stepper.h"

namespace traind {

std::vector<Graph> step_graphs(const Recipe& recipe, const Phase& phase, StateTable& table) {
  std::vector<Graph> graphs;
  graphs.reserve(3);
  if (phase.micro_batch() == phase.share()) {
    graphs.push_back(training_graph(phase.task, recipe.optimizer, phase.schedule, table));
    return graphs;
  }
  graphs.push_back(accumulation_graph(phase.task, phase.share(), table));
  if (const int64_t rest = phase.share() % phase.micro_batch(); rest > 0) {
    Task shorter = phase.task;
    shorter.samples.shape[0] = rest;
    graphs.push_back(accumulation_graph(shorter, phase.share(), table));
  }
  graphs.push_back(update_graph(phase.task, recipe.optimizer, phase.schedule, table));
  return graphs;
}

int64_t runs_per_step(const Phase& phase, size_t index) { return index == 0 ? phase.share() / phase.micro_batch() : 1; }

Stepper::Stepper(const Phase& phase, const std::vector<ProgramPlan>& programs, State& state, Arena& arena, int rank)
    : phase_(phase), share_begin_(static_cast<int32_t>(rank * phase.share())) {
  for (const ProgramPlan& program : programs) executors_.emplace_back(program, state, arena);
}

Executor& Stepper::with_inputs(size_t index, int64_t run, const Batch& batch, int32_t steps_before) {
  Executor& executor = executors_[index];
  executor.write_scalar(ports::kStep, steps_before);
  const bool is_sliced = executors_.size() > 1;
  if (is_sliced && index == executors_.size() - 1) return executor;

  const int64_t first = (index == 0 ? run : runs_per_step(phase_, 0)) * phase_.micro_batch();
  const int64_t count = std::min(phase_.micro_batch(), phase_.share() - first);
  const auto slice_of = [&](std::span<const std::byte> whole) {
    const int64_t each = std::ssize(whole) / phase_.share();
    return whole.subspan(first * each, count * each);
  };
  if (is_sliced) executor.write_scalar(ports::kFirstSample, static_cast<int32_t>(first));
  if (phase_.task.ranks > 1) executor.write_scalar(ports::kShareBegin, share_begin_);
  executor.write(ports::kSamples, slice_of(batch.inputs));
  executor.write(ports::kTargets, slice_of(batch.targets));
  return executor;
}

Stepper::Result Stepper::result(Ticket ticket) const {
  const Executor& last = executors_.back();
  return {last.read_scalar(ticket, ports::kLoss), last.read_scalar(ticket, ports::kLr)};
}

}  // namespace traind
