#pragma once

#include <chrono>
#include <cmath>

#include "worker/inference/validation.h"
#include "worker/plan/planner.h"
#include "worker/train/data_wait.h"
#include "worker/train/stepper.h"

namespace traind {

// The time of a step, averaged over the last few seconds.
class Pace {
 public:
  void add(double seconds) {
    constexpr double kMemorySeconds = 5;
    const double kept = std::exp(-seconds / kMemorySeconds);
    seconds_ = seconds_ * kept + seconds;
    steps_ = steps_ * kept + 1;
  }
  // 0 before the first step.
  double seconds_per_step() const { return steps_ > 0 ? seconds_ / steps_ : 0; }

 private:
  double seconds_ = 0;
  double steps_ = 0;
};

// What exists only while a phase runs. Its programs are compiled here, once.
struct Stage {
  Stage(const Phase& phase, std::span<const std::string> output_names, const PhasePrograms& programs,
        int64_t steps_done, int64_t total_steps, int cores, State& state, Arena& arena, ProcessGroup group)
      : phase(phase),
        loader(phase.train.samples, loader_options(phase, steps_done, total_steps, arena, group.rank())),
        data_watch(phase.train.options, cores),
        stepper(phase, programs.training, state, arena, group.rank()) {
    if (phase.validation) {
      validator.emplace(*phase.validation, phase.validation_step, Validator::Options{output_names},
                        *programs.evaluation, programs.short_evaluation, state, arena, group);
    }
  }

  static LoaderOptions loader_options(const Phase& phase, int64_t steps_done, int64_t total_steps, Arena& arena,
                                      int rank) {
    LoaderOptions options = phase.train.options_of(rank, arena.allocator().backend().pinned_memory());
    options.first_batch = steps_done - phase.first_step;
    options.batches = std::min(phase.end_step(), total_steps) - steps_done;
    return options;
  }

  // The loader refills the batch before this one, so the device must have taken that.
  const Batch& next_batch() {
    stepper.wait_for_uploads();
    return loader.next();
  }

  // As Stepper::queue, but it waits for the step where the watch wants its time.
  template <typename OnSlice>
  Ticket queue(const Batch& batch, int32_t steps_before, const OnSlice& on_slice) {
    const auto start = std::chrono::steady_clock::now();
    const Ticket ticket = stepper.queue(batch, steps_before, on_slice);
    if (data_watch.wants_device_time()) {
      stepper.result(ticket);
      data_watch.set_device_time(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return ticket;
  }

  // Waits for the queued step. Fails the job if one of its samples had an index out of range.
  Stepper::Result finish_queued() {
    const Stepper::Result result = stepper.result(std::exchange(queued, std::nullopt).value());
    if (result.fault) fail_for_index(phase.train_step, Mode::kTraining, phase.train.samples.dataset(), *result.fault);
    return result;
  }

  // Takes in the time of a step. Returns whether the watch has renewed its verdict.
  bool add_step(double seconds) {
    pace.add(seconds);
    return data_watch.add_step(seconds, loader.wait_seconds(), [&] {
      return LoaderActivity{loader.times(), loader.cache_status(), loader.is_remote()};
    });
  }

  double wait_seconds() const { return loader.wait_seconds() + (validator ? validator->wait_seconds() : 0); }

  // Whether the next validation may outlast the time that a daemon gives its workers to stop. It errs towards yes.
  bool validates_slowly() const {
    constexpr double kQuickSeconds = 3;
    if (validation_seconds) return *validation_seconds > kQuickSeconds;
    if (phase.validation->windows || pace.seconds_per_step() == 0) return true;
    return pace.seconds_per_step() * phase.validation->samples.size() / phase.batch() > kQuickSeconds;
  }

  const Phase& phase;
  Loader loader;
  DataWatch data_watch;
  Stepper stepper;
  std::optional<Validator> validator;
  // The step after the cursor's, if it has been started.
  std::optional<Ticket> queued;
  // When the device began that step.
  std::chrono::steady_clock::time_point step_start;
  // The most that was allocated in the latest step.
  int64_t step_bytes = 0;
  Pace pace;
  // What the last validation took.
  std::optional<double> validation_seconds;
  // The work of the phases after it, in steps of this one.
  double later_steps = 0;
};

}  // namespace traind
