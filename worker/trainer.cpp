#include "worker/trainer.h"

#include <malloc.h>

#include <chrono>
#include <cmath>

#include "base/text.h"
#include "worker/checkpoint.h"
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
  Pace pace;
  // The work of the phases after it, in steps of this one.
  double later_steps = 0;
};

class Trainer {
 public:
  Trainer(const internal::TrainTask& task, const Machine& machine, Reporter& reporter)
      : task_(task),
        machine_(machine),
        reporter_(reporter),
        roots_({task.data_roots().begin(), task.data_roots().end()}),
        recipe_(resolve(task.spec(), {}, roots_, machine.cores)),
        plan_(checked_plan()),
        allocator_(machine.backend),
        state_(allocator_, table_),
        arena_(allocator_),
        cursor_(starting_point()),
        earlier_seconds_(cursor_.elapsed_seconds()),
        status_(starting_status()),
        telemetry_(reporter, allocator_, status_) {}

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
    if (plan.peak_bytes() > task_.planned_bytes()) {
      fail(ErrorCode::kResourceExhausted,
           "the job now needs {} more than the {} reserved for it, as its data or its device has changed; submit it "
           "again",
           format_bytes(plan.peak_bytes() - task_.planned_bytes()), format_bytes(task_.planned_bytes()));
    }
    return plan;
  }

  // Fills the state.
  internal::Cursor starting_point() {
    for (const auto& [path, reason] : recipe_.skipped.reasons()) log_skipped({path, reason});
    if (task_.resume_folder().empty()) {
      state_.initialize(recipe_.spec.seed());
      if (recipe_.spec.model().has_weights()) InitialWeights(recipe_, table_, roots_).load(state_);
      return {};
    }
    internal::Cursor cursor = read_checkpoint(task_.resume_folder(), recipe_, state_);
    for (const std::string& path : cursor.skipped_files()) recipe_.skipped.add({path, "see the log"});
    stop_reason_ = reason_to_stop(recipe_.spec.validation(), cursor);
    return cursor;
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
    while (cursor_.step() < stage->phase.end_step() && !is_over()) {
      take_step(*stage);
      follow_step(*stage);
    }
    earlier_wait_seconds_ += stage->wait_seconds();
    telemetry_.report(status_);
  }

  std::unique_ptr<Stage> begin_phase(size_t index) {
    const Phase& phase = recipe_.phases[index];
    const v1::PhasePlan& planned = plan_.phases(index);
    if (arena_.bytes() > 0 && releases_arena(recipe_, index)) {
      arena_.release();
      ++status_.cache_releases;
    }
    ::malloc_trim(0);  // What the scan and the last phase freed must not count beside the new arena.
    LoaderOptions options = phase.train.options;
    options.first_batch = cursor_.step() - phase.first_step;
    const PhasePrograms programs = plan_programs(recipe_, phase, machine_.backend, table_);
    arena_.reserve(planned.arena_bytes());
    auto stage = std::make_unique<Stage>(phase, programs, options, state_, arena_);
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

  void take_step(Stage& stage) {
    const Clock::time_point start = Clock::now();
    const Batch& batch = stage.loader.next();
    note_skipped(batch);
    stage.executor.write(ports::kSamples, batch.inputs);
    stage.executor.write(ports::kTargets, batch.targets);
    stage.executor.write_scalar<int32_t>(ports::kStep, cursor_.step());
    stage.executor.run();
    const float loss = stage.executor.read_scalar(ports::kLoss);
    const int32_t step = cursor_.step() + 1;
    require_finite("loss", loss, step);
    cursor_.set_step(step);

    stage.pace.add(seconds_since(start));
    const int64_t steps_left = std::min(stage.phase.end_step(), recipe_.total_steps) - step;
    status_.epoch = epoch_of(stage.phase, step);
    status_.samples_per_second = batch.count / stage.pace.seconds_per_step();
    status_.eta_seconds = (steps_left + stage.later_steps) * stage.pace.seconds_per_step();
    status_.data_wait_seconds = earlier_wait_seconds_ + stage.wait_seconds();
    telemetry_.record({step, loss, stage.executor.read_scalar(ports::kLr), elapsed_seconds()}, status_);
  }

  // A step's validation comes before its checkpoint, so that resuming never has to make one up.
  void follow_step(Stage& stage) {
    const int32_t step = cursor_.step();
    const v1::CheckpointSpec& checkpoint = recipe_.spec.checkpoint();
    const bool ends_epoch = (step - stage.phase.first_step) % stage.phase.train.batches_per_epoch() == 0;
    std::optional<v1::Validation> validation;
    bool new_best = false;
    if (stage.validator &&
        (step == recipe_.total_steps || (ends_epoch && validates_after(recipe_.spec.validation(), status_.epoch)))) {
      validation = validate(*stage.validator);
      new_best = track_best(recipe_.spec.validation(), *validation, cursor_);
      stop_reason_ = reason_to_stop(recipe_.spec.validation(), cursor_);
    }
    suspended_ = reporter_.suspend_requested();
    if (is_over() || (new_best && checkpoint.keep_best() > 0) ||
        (checkpoint.every_steps() > 0 && step % checkpoint.every_steps() == 0) ||
        (checkpoint.every_seconds() > 0 && seconds_since(last_save_) >= checkpoint.every_seconds())) {
      save(stage.phase, validation);
    }
  }

  v1::Validation validate(Validator& validator) {
    v1::Validation result = validator.run([&](const Batch& batch) { note_skipped(batch); });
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
    internal::Cursor& cursor = *manifest.mutable_cursor() = cursor_;
    cursor.set_elapsed_seconds(elapsed_seconds());
    cursor.clear_skipped_files();
    for (const auto& [path, reason] : recipe_.skipped.reasons()) cursor.add_skipped_files(path);
    if (validation) *manifest.mutable_validation() = *staged.mutable_validation() = *validation;

    staged.set_step(cursor_.step());
    staged.set_folder(fmt::format("{}/step-{}", task_.staging_folder(), cursor_.step()));
    staged.set_bytes(write_checkpoint(staged.folder(), std::move(manifest), recipe_, phase, state_));
    telemetry_.report(status_, std::move(message));
    last_save_ = Clock::now();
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

  static void require_finite(std::string_view name, double loss, int32_t step) {
    if (std::isfinite(loss)) return;
    fail(ErrorCode::kFailedPrecondition,
         "the {} is not finite ({}) at step {}; lower optimizer.lr, or look for NaN and infinity in the data", name,
         std::abs(loss), step);
  }

  double elapsed_seconds() const { return earlier_seconds_ + seconds_since(start_); }

  const Clock::time_point start_ = Clock::now();
  const internal::TrainTask& task_;
  const Machine& machine_;
  Reporter& reporter_;
  const DataRoots roots_;
  Recipe recipe_;
  StateTable table_;
  const v1::Plan plan_;
  Allocator allocator_;
  State state_;
  Arena arena_;

  std::optional<std::string> stop_reason_;
  bool suspended_ = false;
  internal::Cursor cursor_;
  // Spent by the attempts before this one.
  const double earlier_seconds_;
  // Spent by the phases before this one.
  double earlier_wait_seconds_ = 0;
  Clock::time_point last_save_ = Clock::now();
  Telemetry::Status status_;
  Telemetry telemetry_;
};

}  // namespace

internal::Finished train_job(const internal::TrainTask& task, const Machine& machine, Reporter& reporter) {
  return Trainer(task, machine, reporter).run();
}

}  // namespace traind
