#include "worker/trainer.h"

#include <malloc.h>

#include <chrono>
#include <cmath>

#include "base/text.h"
#include "worker/checkpoint.h"
#include "worker/job_device.h"
#include "worker/telemetry.h"
#include "worker/validation.h"
#include "worker/weights.h"

namespace traind {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

template <typename... Args>
void log(fmt::format_string<Args...> format, Args&&... args) {
  std::fputs((fmt::format(format, std::forward<Args>(args)...) + "\n").c_str(), stderr);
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
      : phase(phase), loader(phase.train.samples, options), executor(programs.training, state, arena) {
    if (phase.validation) validator.emplace(phase, *programs.evaluation, state, arena);
  }

  double wait_seconds() const { return loader.wait_seconds() + (validator ? validator->wait_seconds() : 0); }

  const Phase& phase;
  Loader loader;
  Executor executor;
  std::optional<Validator> validator;
  // The step after the cursor's, if it has been started.
  std::optional<QueuedBatch> queued;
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
        roots_({task.data_roots().begin(), task.data_roots().end()}),
        recipe_(resolve(task.spec(), {}, roots_, cores, machine_.gpu)),
        plan_(checked_plan()),
        resumed_(starting_point()),
        cursor_(resumed_.cursor()),
        stop_reason_(reason_to_stop(recipe_.spec.validation(), cursor_)),
        device_(task, {.pinned_choices = {resumed_.kernel_choices().begin(), resumed_.kernel_choices().end()},
                       .log = [](const std::string& line) { log("{}", line); }}),
        status_(starting_status()),
        telemetry_(reporter, status_) {}

  internal::Finished run() {
    for (size_t index = 0; index < recipe_.phases.size() && !is_over(); ++index) {
      if (cursor_.step() < recipe_.phases[index].end_step()) run_phase(index);
    }
    internal::Finished finished;
    finished.set_suspended(!is_done());
    if (cursor_.step() < recipe_.total_steps && stop_reason_) finished.set_reason(*stop_reason_);
    return finished;
  }

 private:
  v1::Plan checked_plan() {
    v1::Plan plan = plan_recipe(recipe_, machine_, table_);
    const bool same_steps = plan.total_steps() == task_.total_steps();
    if (!same_steps && !task_.resume_folder().empty()) {
      fail(ErrorCode::kFailedPrecondition,
           "the data has changed since the job began: it made {} steps, and now makes {}; submit the job again",
           task_.total_steps(), plan.total_steps());
    }
    if (!same_steps || plan.peak_bytes() > task_.planned_bytes() || plan.host_bytes() > task_.planned_host_bytes()) {
      throw PlanChanged(std::move(plan));
    }
    return plan;
  }

  // Empty at step one.
  internal::Manifest starting_point() {
    for (const auto& [path, reason] : recipe_.skipped.reasons()) log_skipped({path, reason});
    if (task_.resume_folder().empty()) return {};
    internal::Manifest manifest = read_manifest(task_.resume_folder(), recipe_);
    for (const std::string& path : manifest.cursor().skipped_files()) recipe_.skipped.add({path, "see the log"});
    return manifest;
  }

  void load_state() {
    telemetry_.watch(device_.allocator());
    arena_.emplace(device_.allocator());
    state_.emplace(device_.allocator(), table_);
    if (!task_.resume_folder().empty()) return read_state(task_.resume_folder(), *state_);
    state_->initialize(recipe_.spec.seed());
    if (recipe_.spec.model().has_weights()) InitialWeights(recipe_, table_, roots_).load(*state_);
  }

  Telemetry::Status starting_status() const {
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
      if (cursor_.step() > saved_step_) save(recipe_.phases[index - 1], std::nullopt);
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
    ::malloc_trim(0);  // What the scan and the last phase freed must not count beside the new arena.
    LoaderOptions options = phase.train.options;
    options.first_batch = cursor_.step() - phase.first_step;
    const PhasePrograms programs = plan_programs(recipe_, phase, *machine_.target, table_);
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
      stage->later_steps += steps * plan_.phases(later).step_flops() / planned.step_flops();
    }

    log("phase {} of {}: size {} x {}, batch {}, steps {} to {}, {} planned", index + 1, recipe_.phases.size(),
        planned.shape(0), planned.shape(1), planned.batch(), cursor_.step() + 1,
        std::min(phase.end_step(), recipe_.total_steps), format_bytes(planned.peak_bytes()));
    status_.phase = index + 1;
    status_.epoch = epoch_of(phase, cursor_.step() + 1);
    telemetry_.report(status_);
    return stage;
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
    note_skipped(batch);
    reporter_.count_batch();
    stage.executor.write_scalar(ports::kStep, steps_before);
    const QueuedBatch queued = queue_batch(stage.executor, batch);
    if (stage.queued) finish_step(stage);
    stage.queued = queued;
    return steps_before + 1;
  }

  // Waits for the queued step, and moves the cursor to it.
  void finish_step(Stage& stage) {
    const QueuedBatch batch = *std::exchange(stage.queued, std::nullopt);
    const float loss = stage.executor.read_scalar(batch.ticket, ports::kLoss);
    const int32_t step = cursor_.step() + 1;
    require_finite("loss", loss, step);
    cursor_.set_step(step);

    stage.pace.add(seconds_since(std::exchange(stage.step_start, Clock::now())));
    const int64_t steps_left = std::min(stage.phase.end_step(), recipe_.total_steps) - step;
    status_.epoch = epoch_of(stage.phase, step);
    status_.samples_per_second = batch.count / stage.pace.seconds_per_step();
    status_.eta_seconds = (steps_left + stage.later_steps) * stage.pace.seconds_per_step();
    status_.data_wait_seconds = earlier_wait_seconds_ + stage.wait_seconds();
    telemetry_.record({step, loss, stage.executor.read_scalar(batch.ticket, ports::kLr), elapsed_seconds()}, status_);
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
    v1::Validation result = validator.run([&](const Batch& batch) {
      note_skipped(batch);
      reporter_.count_batch();
    });
    result.set_step(cursor_.step());
    result.set_epoch(status_.epoch);
    require_finite("validation loss", result.loss(), result.step());
    const bool labelled = !recipe_.classes.empty();
    log("epoch {}, step {}: validation loss {:.4f}{} on {} samples", result.epoch(), result.step(), result.loss(),
        labelled ? fmt::format(", top1 {:.4f}, top5 {:.4f}", result.top1(), result.top5()) : "", result.samples());
    internal::WorkerMessage message;
    *message.mutable_validation() = result;
    telemetry_.report(status_, std::move(message));
    return result;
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
    staged.set_bytes(write_checkpoint(staged.folder(), std::move(manifest), recipe_, phase, *state_));
    telemetry_.report(status_, std::move(message));
    last_save_ = Clock::now();
    saved_step_ = cursor_.step();
  }

  void note_skipped(const Batch& batch) {
    if (batch.skipped.empty()) return;
    for (const SkippedFile& file : batch.skipped) {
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

  double elapsed_seconds() const { return resumed_.cursor().elapsed_seconds() + seconds_since(start_); }

  const Clock::time_point start_ = Clock::now();
  const internal::TrainTask& task_;
  const Machine machine_;
  Reporter& reporter_;
  const DataRoots roots_;
  Recipe recipe_;
  StateTable table_;
  const v1::Plan plan_;
  const internal::Manifest resumed_;
  internal::Cursor cursor_;
  std::optional<std::string> stop_reason_;
  bool suspended_ = false;

  JobDevice device_;
  // Both are made when the first phase has room on the device.
  std::optional<State> state_;
  std::optional<Arena> arena_;

  int32_t saved_step_ = cursor_.step();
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
