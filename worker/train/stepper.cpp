#include "worker/train/stepper.h"

namespace traind {

Stepper::Stepper(const Phase& phase, const std::vector<ProgramPlan>& programs, State& state, Arena& arena, int rank)
    : phase_(phase), rank_(rank) {
  if (!programs.empty() && has_port(programs.back().program, ports::kIndexFaults)) {
    sample_numbers_.resize(phase.micro_batch() * kSampleNumbers);
  }
  for (const ProgramPlan& program : programs) executors_.emplace_back(program, state, arena);
}

Executor& Stepper::with_inputs(size_t index, int64_t run, const Batch& batch, int32_t steps_before) {
  Executor& executor = executors_[index];
  executor.write_scalar(ports::kStep, steps_before);
  const bool is_sliced = executors_.size() > 1;
  if (is_sliced && index == executors_.size() - 1) return executor;

  const int64_t first = (index == 0 ? run : runs_per_step(phase_, 0)) * phase_.micro_batch();
  const int64_t count = std::min(phase_.micro_batch(), phase_.share() - first);
  if (is_sliced) executor.write_scalar(ports::kFirstSample, static_cast<int32_t>(first));
  if (phase_.train_step.ranks > 1)
    executor.write_scalar(ports::kShareBegin, static_cast<int32_t>(rank_ * phase_.share()));
  if (!sample_numbers_.empty()) {
    const std::span numbers = std::span(sample_numbers_).first(count * kSampleNumbers);
    write_sample_numbers(std::span(batch.indices).subspan(first, count), rank_, numbers);
    executor.write(ports::kSampleNumbers, std::as_bytes(numbers));
  }
  for (const auto& [name, tensor] : batch.tensors) {
    const int64_t each = std::ssize(tensor) / phase_.share();
    executor.write_pinned(name, std::span(tensor).subspan(first * each, count * each));
  }
  return executor;
}

void Stepper::wait_for_uploads() {
  for (Executor& executor : executors_) executor.wait_for_uploads();
}

Stepper::Result Stepper::result(Ticket ticket) const {
  const Executor& last = executors_.back();
  Result result{last.read_scalar(ticket, ports::kLoss), last.read_scalar(ticket, ports::kLr)};
  if (sample_numbers_.empty()) return result;
  std::vector<float> faults(phase_.train_step.ranks * kFaultNumbers);
  last.read(ticket, ports::kIndexFaults, std::as_writable_bytes(std::span(faults)));
  result.fault = find_fault(faults);
  return result;
}

}  // namespace traind
