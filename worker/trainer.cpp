#include "worker/trainer.h"

#include <fmt/format.h>
#include <malloc.h>

#include <chrono>
#include <cmath>

#include "base/text.h"
#include "worker/checkpoint.h"
#include "worker/job_device.h"
#include "worker/log.h"
#include "worker/start.h"
#include "worker/stepper.h"
#include "worker/stopping.h"
#include "worker/telemetry.h"
#include "worker/validation.h"

namespace traind {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// Runs `write`, and tells the daemon if it fails for lack of room.
template <typename Write>
auto minding_the_disk(Write write) {
  try {
    return write();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kResourceExhausted) throw;
    throw RemediableError(error, internal::Failure::CAUSE_DISK_FULL);
  }
}

Sources training_sources(const internal::TrainTask& task) {
  Sources sources = sources_of(task);
  sources.own_checkpoint = task.resume_folder();
  if (!sources.own_checkpoint.empty()) check_own_checkpoint(sources.own_checkpoint);
  return sources;
}

// The time of a step, averaged over the last few seconds.
class Pace {
 public:
  void add(double seconds) {
    constexpr double kMemorySeconds = 5;
    const double kept = std::exp(-seconds / kMemorySeconds);
    seconds_ = seconds_ * kept + seconds;
    steps_ = steps_ * kept + 1;
  }
  double seconds_per_step() const { return seconds_ / steps_; }

 private:
  double seconds_ = 0;
  double steps_ = 0;
};

// What exists only while a phase runs. Its programs are compiled here, once.
struct Stage {
  Stage(const Phase& phase, const PhasePrograms& programs, const LoaderOptions& options, State& state, Arena& arena)
      : phase(phase), loader(phase.train.samples, options), stepper(phase, programs.training, state, arena) {
    if (phase.validation)
      validator.emplace(*phase.validation, phase.validation_task, *programs.evaluation, state, arena);
  }

  double wait_seconds() const { return loader.wait_seconds() + (validator ? validator->wait_seconds() : 0); }

  const Phase& phase;
  Loader loader;
  Stepper stepper;
  std::optional<Validator> validator;
  // The step after the cursor's, if it has been started.
  std::optional<Ticket> queued;
  // When the device began that step.
  Clock::time_point step_start;
  Pace pace;
  // The work of the phases after it, in steps of this one.
  double later_steps = 0;
};

class Trainer {
 public:
  Trainer(const internal::TrainTask& task, int cores, Reporter& reporter)
      : task_(task),
        machine_(machine_of(task.device(), cores)),
        reporter_(reporter),
        sources_(training_sources(task)),
        recipe_(resolve(task.spec(), sources_, cores, machine_.gpu)),
        plan_(checked_plan()),
        start_(recipe_, sources_, table_),
        cursor_(start_.cursor()),
        stop_reason_(reason_to_stop(recipe_.spec.validation(), cursor_)),
        device_(task.device(), task.device_lock_file(),
                {.pinned_choices = start_.kernel_choices(), .log = [](const std::string& line) { log("{}", line); }}),
        status_(starting_status()),
        telemetry_(reporter, status_) {}

  internal::Finished run() {
    if (!is_done() || is_unsaved()) prepare_volumes();
    if (is_unsaved() && !suspended_) save_untrained();
    for (size_t index = 0; index < recipe_.phases.size() && !is_over(); ++index) {
      if (cursor_.step() < recipe_.phases[index].end_step()) run_phase(index);
    }
    internal::Finished finished;
    finished.set_suspended(!is_done() || is_unsaved());
    if (cursor_.step() < recipe_.total_steps && stop_reason_) finished.set_reason(*stop_reason_);
    return finished;
  }

 private:
  v1::Plan checked_plan() {
    v1::Plan plan = plan_recipe(recipe_, machine_, table_, PlanDepth::kFit);
    const bool same_steps = plan.total_steps() == task_.total_steps();
    if (!same_steps && !task_.resume_folder().empty()) {
      fail(ErrorCode::kFailedPrecondition,
           "the data has changed since the job began: it made {} steps, and now makes {}; submit the job again",
           task_.total_steps(), plan.total_steps());
    }
    if (!task_.resume_folder().empty()) check_same_data(task_.resume_folder(), recipe_);
    if (!same_steps || plan.peak_bytes() > task_.planned_bytes() || plan.host_bytes() > task_.planned_host_bytes()) {
      throw PlanChanged(plan_recipe(recipe_, machine_, table_, PlanDepth::kMinimum));
    }
    return plan;
  }

  void prepare_volumes() {
    struct Suspended {};
    try {
      for (const auto& volumes : recipe_.volumes) {
        const int64_t cases = volumes->info().samples;
        minding_the_disk([&] {
          volumes->prepare([&](int64_t done) {
            if (reporter_.suspend_requested()) throw Suspended();
            reporter_.count_batch();
            status_.waiting_reason = fmt::format("preparing the volumes: {} of {} cases", done, cases);
            telemetry_.report(status_);
          });
        });
      }
    } catch (const Suspended&) {
      suspended_ = true;
    }
    set_waiting("");
  }

  // A job of 0 steps has only its checkpoint to make.
  bool is_unsaved() const { return recipe_.total_steps == 0 && saved_step_ < 0; }

  void save_untrained() {
    const std::unique_ptr<Stage> stage = begin_phase(0);
    if (stage) save(stage->phase, stage->validator ? std::optional(validate(*stage->validator)) : std::nullopt);
  }

  void load_state() {
    telemetry_.watch(device_.allocator());
    arena_.emplace(device_.allocator());
    state_.emplace(device_.allocator(), table_);
    start_.load(*state_);
  }

  Telemetry::Status starting_status() {
    for (const auto& [path, reason] : recipe_.skipped.reasons()) log_skipped({path, reason});
    for (const std::string& path : cursor_.skipped_files()) recipe_.skipped.add({path, "see the log"});
    const int64_t step = std::max(cursor_.step(), 1);
    const auto phase = std::ranges::lower_bound(recipe_.phases, step, {}, &Phase::end_step);
    if (phase == recipe_.phases.end())
      refuse("the checkpoint is at step {}, past the job's end; has its data shrunk?", step);
    return {.epoch = epoch_of(*phase, step),
            .phase = static_cast<int32_t>(phase - recipe_.phases.begin() + 1),
            .skipped_samples = static_cast<int32_t>(recipe_.skipped.count())};
  }

  // Both count from 1.
  static int32_t epoch_of(const Phase& phase, int64_t step) {
    return phase.train.options.first_epoch + (step - 1 - phase.first_step) / phase.train.batches_per_epoch() + 1;
  }

  bool is_done() const { return stop_reason_ || cursor_.step() >= recipe_.total_steps; }
  bool is_over() const { return suspended_ || is_done(); }

  void run_phase(size_t index) {
    const std::unique_ptr<Stage> stage = begin_phase(index);
    if (!stage) {
      if (state_ && cursor_.step() > std::max(saved_step_, start_.cursor().step()))
        save(recipe_.phases[index - 1], std::nullopt);
      return;
    }
    while (cursor_.step() < stage->phase.end_step() && !is_over()) follow_step(*stage, start_step(*stage));
    earlier_wait_seconds_ += stage->wait_seconds();
    telemetry_.report(status_);
  }

  // Null if the job was suspended while it waited for the device.
  std::unique_ptr<Stage> begin_phase(size_t index) {
    const Phase& phase = recipe_.phases[index];
    const v1::PhasePlan& planned = plan_.phases(index);
    if (arena_ && releases_arena(recipe_, index)) {
      arena_->release();
      ++status_.cache_releases;
    }
    LoaderOptions options = phase.train.options;
    options.first_batch = cursor_.step() - phase.first_step;
    const PhasePrograms programs = plan_programs(recipe_, plan_, index, machine_, table_);
    ::malloc_trim(0);  // What the scan, planning and the last phase freed must not count beside the new arena.
    std::unique_ptr<Stage> stage;
    const auto load = [&] {
      set_waiting("");
      if (!state_) load_state();
      arena_->reserve(planned.arena_bytes());
      stage = std::make_unique<Stage>(phase, programs, options, *state_, *arena_);
    };
    suspended_ = !device_.enter_phase(planned, load, [&](const std::string& reason) {
      set_waiting(reason);
      return !reporter_.suspend_requested();
    });
    if (suspended_) return nullptr;
    if (device_.gpu()) status_.wrong_kernels = device_.gpu()->stats().wrong_candidates;
    for (size_t later = index + 1; later < recipe_.phases.size(); ++later) {
      const Phase& next = recipe_.phases[later];
      const int64_t steps = std::clamp<int64_t>(recipe_.total_steps - next.first_step, 0, next.steps());
      if (steps > 0) stage->later_steps += steps * plan_.phases(later).step_flops() / planned.step_flops();
    }

    log_phase(index);
    status_.phase = index + 1;
    status_.epoch = epoch_of(phase, cursor_.step() + 1);
    telemetry_.report(status_);
    return stage;
  }

  void log_phase(size_t index) const {
    const Phase& phase = recipe_.phases[index];
    const v1::PhasePlan& planned = plan_.phases(index);
    log("found {} {}: {} for training, {} for validation", planned.train_samples() + planned.validation_samples(),
        recipe_.volumes.empty() ? "samples" : "cases", planned.train_samples(), planned.validation_samples());
    if (recipe_.total_steps == 0) return;
    log("phase {} of {}: size {}, batch {}{}, steps {} to {}, {} planned", index + 1, recipe_.phases.size(),
        fmt::join(planned.shape(), " x "), phase.batch(),
        phase.micro_batch() < phase.batch() ? fmt::format(" in slices of {}", phase.micro_batch()) : "",
        cursor_.step() + 1, std::min(phase.end_step(), recipe_.total_steps), format_bytes(planned.peak_bytes()));
  }

  void set_waiting(const std::string& reason) {
    if (reason == status_.waiting_reason) return;
    if (status_.waiting_reason.empty()) log("{}", reason);
    status_.waiting_reason = reason;
    telemetry_.report(status_);
  }

  // Queues a step before it waits for the one before, so that the device always has work. Returns the step's number.
  int32_t start_step(Stage& stage) {
    if (!stage.queued) stage.step_start = Clock::now();
    const int32_t steps_before = cursor_.step() + (stage.queued ? 1 : 0);
    const Batch& batch = stage.loader.next();
    note_skipped(batch.skipped);
    const Ticket queued = stage.stepper.queue(batch, steps_before, [&] { reporter_.count_batch(); });
    if (stage.queued) finish_step(stage);
    stage.queued = queued;
    return steps_before + 1;
  }

  // Waits for the queued step, and moves the cursor to it.
  void finish_step(Stage& stage) {
    const auto [loss, lr] = stage.stepper.result(*std::exchange(stage.queued, std::nullopt));
    const int32_t step = cursor_.step() + 1;
    require_finite("loss", loss, step);
    cursor_.set_step(step);

    stage.pace.add(seconds_since(std::exchange(stage.step_start, Clock::now())));
    const int64_t steps_left = std::min(stage.phase.end_step(), recipe_.total_steps) - step;
    status_.epoch = epoch_of(stage.phase, step);
    status_.samples_per_second = stage.phase.batch() / stage.pace.seconds_per_step();
    status_.eta_seconds = (steps_left + stage.later_steps) * stage.pace.seconds_per_step();
    status_.data_wait_seconds = earlier_wait_seconds_ + stage.wait_seconds();
    telemetry_.record({step, loss, lr, elapsed_seconds()}, status_);
  }

  // The step stays queued unless something needs its results. Its validation comes before its checkpoint, so that
  // resuming never has to make one up.
  void follow_step(Stage& stage, int32_t step) {
    const v1::CheckpointSpec& checkpoint = recipe_.spec.checkpoint();
    const bool is_last = step == recipe_.total_steps;
    const bool ends_epoch = (step - stage.phase.first_step) % stage.phase.train.batches_per_epoch() == 0;
    const bool validates =
        stage.validator &&
        (is_last || (ends_epoch && validates_after(recipe_.spec.validation(), epoch_of(stage.phase, step))));
    suspended_ = reporter_.suspend_requested();
    bool saves = is_last || suspended_ || (checkpoint.every_steps() > 0 && step % checkpoint.every_steps() == 0) ||
                 (checkpoint.every_seconds() > 0 && seconds_since(last_save_) >= checkpoint.every_seconds());
    const bool has_run = !machine_.gpu;  // A CPU's queue is the calling thread.
    if (has_run || validates || saves || step == stage.phase.end_step()) finish_step(stage);

    std::optional<v1::Validation> validation;
    if (validates) {
      validation = validate(*stage.validator);
      const bool new_best = track_best(recipe_.spec.validation(), *validation, cursor_);
      stop_reason_ = reason_to_stop(recipe_.spec.validation(), cursor_);
      saves = saves || stop_reason_ || (new_best && checkpoint.keep_best() > 0);
    }
    if (saves) save(stage.phase, validation);
  }

  v1::Validation validate(Validator& validator) {
    v1::Validation result = validator.run([&](std::span<const SkippedFile> skipped) {
      note_skipped(skipped);
      reporter_.count_batch();
    });
    result.set_step(cursor_.step());
    result.set_epoch(status_.epoch);
    require_finite("validation loss", result.loss(), result.step());
    log("epoch {}, step {}: validation loss {:.4f}{} on {} samples", result.epoch(), result.step(), result.loss(),
        scores_of(result), result.samples());
    internal::WorkerMessage message;
    *message.mutable_validation() = result;
    telemetry_.report(status_, std::move(message));
    return result;
  }

  std::string scores_of(const v1::Validation& result) const {
    if (recipe_.model().segments_volumes) return fmt::format(", dice {:.4f}", result.dice());
    return recipe_.classes.empty() ? "" : fmt::format(", top1 {:.4f}, top5 {:.4f}", result.top1(), result.top5());
  }

  void save(const Phase& phase, const std::optional<v1::Validation>& validation) {
    internal::Manifest manifest;
    internal::WorkerMessage message;
    internal::StagedCheckpoint& staged = *message.mutable_checkpoint();
    manifest.set_job_id(task_.job_id());
    manifest.set_total_steps(recipe_.total_steps);
    manifest.set_finished(is_done());
    internal::Cursor& cursor = *manifest.mutable_cursor() = cursor_;
    cursor.set_elapsed_seconds(elapsed_seconds());
    cursor.clear_skipped_files();
    for (const auto& [path, reason] : recipe_.skipped.reasons()) cursor.add_skipped_files(path);
    if (validation) *manifest.mutable_validation() = *staged.mutable_validation() = *validation;
    if (const gpu::GpuBackend* gpu = device_.gpu()) {
      manifest.mutable_kernel_choices()->insert(gpu->choices().begin(), gpu->choices().end());
    }

    staged.set_step(cursor_.step());
    staged.set_folder(fmt::format("{}/step-{}", task_.staging_folder(), cursor_.step()));
    staged.set_bytes(minding_the_disk(
        [&] { return write_checkpoint(staged.folder(), std::move(manifest), recipe_, phase, *state_); }));
    telemetry_.report(status_, std::move(message));
    last_save_ = Clock::now();
    saved_step_ = cursor_.step();
  }

  void note_skipped(std::span<const SkippedFile> files) {
    if (files.empty()) return;
    for (const SkippedFile& file : files) {
      if (recipe_.skipped.add(file)) log_skipped(file);
    }
    status_.skipped_samples = recipe_.skipped.count();
    telemetry_.report(status_);
    recipe_.skipped.check_limit(ErrorCode::kDataLoss);
  }

  static void log_skipped(const SkippedFile& file) { log("skipped {:?}: {}", file.path, file.reason); }

  // In fp16, a gradient's overflow leaves the loss finite: the device skips that step.
  void require_finite(std::string_view name, double loss, int32_t step) const {
    if (std::isfinite(loss)) return;
    fail(ErrorCode::kFailedPrecondition,
         "the {} is not finite ({}) at step {}; {}lower optimizer.lr, or look for NaN and infinity in the data", name,
         std::abs(loss), step, recipe_.spec.precision() == "fp16" ? "use a precision with more range than fp16, " : "");
  }

  double elapsed_seconds() const { return start_.cursor().elapsed_seconds() + seconds_since(start_time_); }

  const Clock::time_point start_time_ = Clock::now();
  const internal::TrainTask& task_;
  const Machine machine_;
  Reporter& reporter_;
  const Sources sources_;
  Recipe recipe_;
  StateTable table_;
  const v1::Plan plan_;
  const Start start_;
  internal::Cursor cursor_;
  std::optional<std::string> stop_reason_;
  bool suspended_ = false;

  JobDevice device_;
  // Both are made when the first phase has room on the device.
  std::optional<State> state_;
  std::optional<Arena> arena_;

  // That of the job's latest checkpoint, or -1.
  int32_t saved_step_ = task_.resume_folder().empty() ? -1 : cursor_.step();
  // Spent by the phases before this one.
  double earlier_wait_seconds_ = 0;
  Clock::time_point last_save_ = Clock::now();
  Telemetry::Status status_;
  Telemetry telemetry_;
};

}  // namespace

internal::Finished train_job(const internal::TrainTask& task, int cores, Reporter& reporter) {
  return Trainer(task, cores, reporter).run();
}

}  // namespace traind
