#include "worker/train/trainer.h"

#include <fmt/format.h>
#include <malloc.h>

#include <chrono>
#include <cmath>

#include "base/text.h"
#include "engine/collectives/gloo.h"
#include "engine/data/remote_scan.h"
#include "worker/checkpoint/starting_point.h"
#include "worker/config/defaults.h"
#include "worker/config/lost_samples.h"
#include "worker/device/job_device.h"
#include "worker/link/log.h"
#include "worker/train/descriptions.h"
#include "worker/train/divergence.h"
#include "worker/train/hash_ahead.h"
#include "worker/train/saver.h"
#include "worker/train/stage.h"
#include "worker/train/stopping.h"
#include "worker/train/time_limit.h"

namespace traind {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

Locations training_locations(const internal::TrainTask& task) {
  Locations locations = locations_of(task);
  locations.own_checkpoint = task.resume_folder();
  locations.caches_photos = true;
  if (!locations.own_checkpoint.empty()) check_own_checkpoint(locations.own_checkpoint);
  return locations;
}

class Trainer {
 public:
  Trainer(const internal::TrainTask& task, int cores, Reporter& reporter, ProcessGroup group)
      : task_(task),
        group_(group),
        machine_(machine_of(task.device(), cores, task.folders())),
        reporter_(reporter),
        locations_(training_locations(task)),
        recipe_(resolve(task.spec(), locations_, cores, machine_.gpu)),
        plan_(checked_plan()),
        start_(recipe_, locations_, table_),
        cursor_(start_.cursor()),
        stop_reason_(reason_to_stop(recipe_.spec.validation(), cursor_)),
        device_(task, reporter, start_.kernel_choices()),
        status_(starting_status()),
        telemetry_(reporter, status_),
        saver_(task.staging_folder(), recipe_, telemetry_, task.resume_folder().empty() ? -1 : cursor_.step()) {}

  internal::Finished run() {
    if (!is_done() && recipe_.volumes.empty()) hash_ahead(recipe_.sets, reporter_);
    const double startup_seconds = seconds_since(start_time_);
    if (!is_done() || is_unsaved()) prepare_volumes();
    if (awaits_timing(recipe_.spec) && !suspended_) choose_steps(startup_seconds);
    if (is_unsaved() && !suspended_) save_untrained();
    for (size_t index = 0; index < recipe_.phases.size() && !is_over(); ++index) {
      if (cursor_.step() < recipe_.phases[index].end_step()) run_phase(index);
    }
    saver_.flush();
    if (group_.size() > 1 && has_joined_ && is_done()) compare_ranks();
    internal::Finished finished;
    finished.set_suspended(!is_done() || is_unsaved());
    if (cursor_.step() < recipe_.total_steps && stop_reason_) finished.set_reason(*stop_reason_);
    return finished;
  }

 private:
  v1::Plan checked_plan() {
    v1::Plan plan = plan_recipe(recipe_, machine_, table_, PlanDepth::kFit, &first_programs_);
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
        with_disk_check([&] {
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
    agree_with_ranks();
    if (!recipe_.volumes.empty() && !suspended_) locations_.cache().trim();
  }

  // Throws the plan with the spec that the next attempt trains by, unless the job is suspended meanwhile.
  void choose_steps(double startup_seconds) {
    // Loading takes longer only where it tunes kernels or waits for the device, which the next attempt need not do.
    constexpr double kMostLoadingSeconds = 5;
    const Clock::time_point start = Clock::now();
    const std::unique_ptr<Stage> stage = begin_phase(0);
    if (!stage) return;
    const double restart_seconds = startup_seconds + std::min(seconds_since(start), kMostLoadingSeconds);
    set_waiting("timing a few steps, to fit max_seconds");
    const double limit = recipe_.spec.max_seconds();
    const std::optional<Costs> costs = measure_costs(
        *stage, limit, recipe_.total_steps, group_, [&] { saver_.rehearse(manifest(std::nullopt), *state_); },
        [&] {
          reporter_.count_batch();
          return !reporter_.suspend_requested();
        });
    suspended_ = !costs;
    if (suspended_) return;
    std::array seconds_left{(limit - seconds_since(start_time_) - restart_seconds) / group_.size()};
    group_.all_reduce(seconds_left);
    Warnings warnings;
    v1::Plan plan = plan_;
    *plan.mutable_spec() = fit_to_time(recipe_, *costs, seconds_left[0], cursor_.step(), warnings);
    plan.set_total_steps(std::min<int64_t>(plan.spec().steps(), recipe_.total_steps));
    plan.mutable_warnings()->Assign(warnings.begin(), warnings.end());
    say("a step takes {:.3g} s, a validation {:.3g} s and a checkpoint {:.3g} s, so the job gets {} steps", costs->step,
        costs->validation, costs->checkpoint, plan.spec().steps());
    throw PlanChanged(std::move(plan));
  }

  // All ranks must stop at the same step and count the same skipped files, so they come here after each step and wait.
  void agree_with_ranks() {
    const auto [suspended, has_news] = group_.any(suspended_, !newly_skipped_.empty());
    suspended_ = suspended;
    if (!has_news) return;
    std::vector<SkippedFile> files;
    for (const auto& [path, reason] : group_.merge(newly_skipped_)) files.push_back({path, reason});
    note_skipped(files);
    newly_skipped_.clear();
  }

  // The checkpoint has been saved by now, so nothing is lost if this throws.
  void compare_ranks() const {
    const std::vector<int> diverged = diverged_ranks(group_, *state_);
    if (diverged.empty()) return say("the weights of all {} ranks are identical", group_.size());
    fail(ErrorCode::kInternal,
         "the weights of rank {} differ from rank 0's, which the checkpoint holds; do all nodes have the same kind of "
         "processor, and the same starting weights? Resume the job to accept the checkpoint",
         fmt::join(diverged, ", "));
  }

  // A job of 0 steps has only its checkpoint to make.
  bool is_unsaved() const { return recipe_.total_steps == 0 && saver_.saved_step() < 0; }

  void save_untrained() {
    const std::unique_ptr<Stage> stage = begin_phase(0);
    if (stage) save(stage->validator ? std::optional(validate(*stage)) : std::nullopt);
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
  bool has_unsaved_steps(int32_t steps) const { return steps > std::max(saver_.saved_step(), start_.cursor().step()); }

  void run_phase(size_t index) {
    const std::unique_ptr<Stage> stage = begin_phase(index);
    if (!stage) {
      if (state_ && has_unsaved_steps(cursor_.step())) save(std::nullopt);
      return;
    }
    reporter_.set_free_to_leave(false);
    while (cursor_.step() < stage->phase.end_step() && !is_over()) {
      keep_spare_if_needed(*stage);
      follow_step(*stage, start_step(*stage));
    }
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
    std::optional<PhasePrograms> programs = std::exchange(first_programs_, std::nullopt);
    if (index > 0) {
      programs.reset();
      programs = plan_programs(recipe_, plan_, index, machine_, table_);
    }
    ::malloc_trim(0);  // What the scan, planning and the last phase freed must not count beside the new arena.
    std::unique_ptr<Stage> stage;
    const auto load = [&] {
      set_waiting("");
      if (!state_) load_state();
      arena_->reserve(planned.arena_bytes());
      stage = std::make_unique<Stage>(phase, recipe_.output_names, *programs, cursor_.step(), recipe_.total_steps,
                                      machine_.cores, *state_, *arena_, group_);
    };
    enter_phase(planned, load);
    if (suspended_) return nullptr;
    if (device_.gpu()) status_.wrong_kernels = device_.gpu()->stats().wrong_candidates;
    for (size_t later = index + 1; later < recipe_.phases.size(); ++later) {
      const Phase& next = recipe_.phases[later];
      const int64_t steps = std::clamp<int64_t>(recipe_.total_steps - next.first_step, 0, next.steps);
      if (steps > 0) stage->later_steps += steps * plan_.phases(later).step_flops() / planned.step_flops();
    }

    log_phase(index);
    status_.phase = index + 1;
    status_.epoch = epoch_of(phase, cursor_.step() + 1);
    telemetry_.report(status_);
    return stage;
  }

  // On GPUs, the first rank tunes before the others and they take its kernels, as those are what a checkpoint pins.
  void enter_phase(const v1::PhasePlan& planned, const std::function<void()>& load) {
    const auto enter = [&] {
      suspended_ = !device_.enter_phase(planned, load, [&](const std::string& reason) {
        set_waiting(reason);
        return !reporter_.suspend_requested();
      });
    };
    const bool goes_first = group_.leads() || !machine_.gpu;
    if (goes_first) enter();
    agree_with_ranks();
    if (suspended_ || group_.size() == 1) return;
    if (machine_.gpu) {
      device_.pin(group_.merge(group_.leads() ? device_.gpu()->choices() : gpu::Choices()));
      if (!goes_first) enter();
      agree_with_ranks();
    }
    if (!suspended_ && !std::exchange(has_joined_, true)) device_.join(*group_.ranks());
  }

  void log_phase(size_t index) const {
    const Phase& phase = recipe_.phases[index];
    const v1::PhasePlan& planned = plan_.phases(index);
    say("found {} {}: {} for training, {} for validation", planned.train_samples() + planned.validation_samples(),
        recipe_.volumes.empty() ? "samples" : "cases", planned.train_samples(), planned.validation_samples());
    if (recipe_.total_steps == 0 || awaits_timing(recipe_.spec)) return;
    say("phase {} of {}: {}, steps {} to {}, {} planned", index + 1, recipe_.phases.size(),
        describe_batch(phase, planned), cursor_.step() + 1, std::min(phase.end_step(), recipe_.total_steps),
        format_bytes(planned.peak_bytes()));
  }

  void set_waiting(const std::string& reason) {
    if (reason == status_.waiting_reason) return;
    if (status_.waiting_reason.empty()) say("{}", reason);
    status_.waiting_reason = reason;
    telemetry_.report(status_);
  }

  int32_t steps_started(const Stage& stage) const { return cursor_.step() + (stage.queued ? 1 : 0); }

  static bool ends_epoch(const Phase& phase, int32_t step) {
    return (step - phase.first_step) % phase.train.batches_per_epoch() == 0;
  }

  bool validates_at(const Stage& stage, int32_t step) const {
    return stage.validator &&
           (step == recipe_.total_steps ||
            (ends_epoch(stage.phase, step) && validates_after(recipe_.spec.validation(), epoch_of(stage.phase, step))));
  }

  // A step's checkpoint follows its validation, which a daemon that is stopping or preempting cannot always wait for.
  // With a spare of the step before, that costs one step.
  void keep_spare_if_needed(Stage& stage) {
    const int32_t steps = steps_started(stage);
    if (!group_.leads() || !validates_at(stage, steps + 1) || !has_unsaved_steps(steps)) return;
    // A store may go away at any time.
    const bool is_at_risk = is_remote(stage.phase.validation->samples.dataset());
    if (!is_at_risk && !stage.validates_slowly()) return;
    if (stage.queued) finish_step(stage);
    saver_.keep_spare(manifest(std::nullopt), *state_);
    if (is_at_risk && group_.size() > 1) saver_.use_spare();  // Another rank's failure would leave no time for that.
  }

  void fall_back_on_spare(const Stage& stage) {
    saver_.use_spare();
    if (!stage.validates_slowly() || has_unsaved_steps(cursor_.step() - 1)) return;
    saver_.flush();
    reporter_.set_free_to_leave(true);
  }

  // Data that is out of reach or was edited can be put back, so the steps until here are saved first.
  const Batch& next_batch(Stage& stage) {
    const Batch* batch = nullptr;
    std::exception_ptr error;
    // Unless the ranks agree on it first, the others may be in the next step already.
    const bool may_save = group_.size() == 1 || is_remote(stage.phase.train.samples.dataset());
    try {
      batch = &stage.next_batch();
    } catch (const Error&) {
      if (!may_save) throw;
      error = std::current_exception();
    }
    if (!may_save || !group_.any(error != nullptr)[0]) return *batch;
    if (stage.queued) finish_step(stage);
    if (has_unsaved_steps(cursor_.step())) save(std::nullopt);
    saver_.flush();
    group_.any(false);  // The first rank to fail ends them all.
    if (error) std::rethrow_exception(error);
    throw LostRank("another rank could not read its data");
  }

  // Queues a step before it waits for the one before, so that the device always has work. Returns the step's number.
  int32_t start_step(Stage& stage) {
    if (!stage.queued) stage.step_start = Clock::now();
    const int32_t steps_before = steps_started(stage);
    const Batch& batch = next_batch(stage);
    note_skipped(batch.skipped);
    device_.allocator().take_recent_peak();  // That of a validation is not this step's.
    const Ticket queued = stage.queue(batch, steps_before, [&] { reporter_.count_batch(); });
    stage.step_bytes = device_.allocator().take_recent_peak();
    if (stage.queued) finish_step(stage);
    stage.queued = queued;
    return steps_before + 1;
  }

  // Waits for the queued step, and moves the cursor to it.
  void finish_step(Stage& stage) {
    const Stepper::Result result = stage.finish_queued();
    const int32_t step = cursor_.step() + 1;
    require_finite("loss", result.loss, step);
    cursor_.set_step(step);

    const double seconds = seconds_since(std::exchange(stage.step_start, Clock::now()));
    if (stage.add_step(seconds)) telemetry_.set_data_wait(stage.data_watch.verdict());
    const int64_t steps_left = std::min(stage.phase.end_step(), recipe_.total_steps) - step;
    status_.epoch = epoch_of(stage.phase, step);
    status_.samples_per_second = stage.phase.batch() / stage.pace.seconds_per_step();
    status_.eta_seconds = (steps_left + stage.later_steps) * stage.pace.seconds_per_step();
    status_.data_wait_seconds = earlier_wait_seconds_ + stage.wait_seconds();
    telemetry_.record({step, result.loss, result.lr, elapsed_seconds(), status_.phase, stage.step_bytes,
                       device_.allocator().stats().cached},
                      status_);
  }

  // The step stays queued unless something needs its results. Its validation comes before its checkpoint, so that
  // resuming never has to make one up.
  void follow_step(Stage& stage, int32_t step) {
    saver_.check();
    const bool validates = validates_at(stage, step);
    suspended_ = reporter_.suspend_requested();
    agree_with_ranks();
    bool saves = step == recipe_.total_steps || suspended_ || (group_.leads() && saver_.is_due(step));
    const bool has_run = !machine_.gpu;  // A CPU's queue is the calling thread.
    if (has_run || validates || saves || step == stage.phase.end_step()) finish_step(stage);

    std::optional<v1::Validation> validation;
    if (validates) {
      validation = validate_or_save(stage);
      forget_inflated_best(recipe_.spec.validation(), *validation, cursor_);
      const bool new_best = track_best(recipe_.spec.validation(), *validation, cursor_);
      stop_reason_ = reason_to_stop(recipe_.spec.validation(), cursor_);
      saves = saves || suspended_ || stop_reason_ || (new_best && recipe_.spec.checkpoint().keep_best() > 0);
    }
    if (suspended_ || step == recipe_.total_steps || ends_epoch(stage.phase, step)) {
      for (const UsedSet& set : recipe_.sets) share_hashes(*set.dataset, group_);
    }
    if (saves) save(validation);
  }

  v1::Validation validate_or_save(Stage& stage) {
    try {
      return validate(stage);
    } catch (const Error&) {
      saver_.use_spare();
      saver_.flush();
      throw;
    }
  }

  v1::Validation validate(Stage& stage) {
    const Clock::time_point start = Clock::now();
    v1::Validation result = stage.validator
                                ->run([&](std::span<const SkippedFile> skipped) {
                                  note_skipped(skipped);
                                  reporter_.count_batch();
                                  suspended_ = suspended_ || reporter_.suspend_requested();
                                  if (suspended_) fall_back_on_spare(stage);
                                })
                                .validation;
    reporter_.set_free_to_leave(false);
    stage.validation_seconds = seconds_since(start);
    saver_.drop_spare();
    agree_with_ranks();
    result.set_step(cursor_.step());
    result.set_epoch(status_.epoch);
    require_finite("validation loss", result.loss(), result.step());
    say("epoch {}, step {}: validation loss {:.4f}{} on {} samples", result.epoch(), result.step(), result.loss(),
        describe_scores(result, recipe_.task().metric), result.samples());
    internal::WorkerMessage message;
    *message.mutable_validation() = result;
    telemetry_.send(std::move(message));
    return result;
  }

  void save(const std::optional<v1::Validation>& validation) {
    if (group_.leads()) saver_.save(manifest(validation), *state_);
  }

  internal::Manifest manifest(const std::optional<v1::Validation>& validation) const {
    internal::Manifest manifest;
    manifest.set_job_id(task_.job_id());
    manifest.set_owner(task_.owner());
    manifest.set_total_steps(recipe_.total_steps);
    manifest.set_finished(is_done());
    internal::Cursor& cursor = *manifest.mutable_cursor() = cursor_;
    cursor.set_elapsed_seconds(elapsed_seconds());
    cursor.clear_skipped_files();
    for (const auto& [path, reason] : recipe_.skipped.reasons()) cursor.add_skipped_files(path);
    if (validation) *manifest.mutable_validation() = *validation;
    if (const gpu::GpuBackend* gpu = device_.gpu()) {
      manifest.mutable_kernel_choices()->insert(gpu->choices().begin(), gpu->choices().end());
    }
    return manifest;
  }

  void note_skipped(std::span<const SkippedFile> files) {
    if (files.empty()) return;
    for (const SkippedFile& file : files) {
      if (!recipe_.skipped.add(file)) continue;
      log_skipped(file);
      newly_skipped_.emplace(file.path, file.reason);
    }
    status_.skipped_samples = recipe_.skipped.count();
    telemetry_.report(status_);
    check_lost_samples(recipe_, ErrorCode::kDataLoss);
  }

  void log_skipped(const SkippedFile& file) const { say("skipped {:?}: {}", file.path, file.reason); }

  // Logs what every rank could, once.
  template <typename... Args>
  void say(fmt::format_string<Args...> format, Args&&... args) const {
    if (group_.leads()) log(format, std::forward<Args>(args)...);
  }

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
  const ProcessGroup group_;
  const Machine machine_;
  Reporter& reporter_;
  const Locations locations_;
  Recipe recipe_;
  StateTable table_;
  // From planning, until a phase begins.
  std::optional<PhasePrograms> first_programs_;
  const v1::Plan plan_;
  const StartingPoint start_;
  internal::Cursor cursor_;
  std::optional<std::string> stop_reason_;
  bool suspended_ = false;
  // By path: the files that this rank has skipped since the ranks last agreed.
  ProcessGroup::Texts newly_skipped_;

  JobDevice device_;
  bool has_joined_ = false;
  // Both are made when the first phase has room on the device.
  std::optional<State> state_;
  std::optional<Arena> arena_;

  // Spent by the phases before this one.
  double earlier_wait_seconds_ = 0;
  Telemetry::Status status_;
  Telemetry telemetry_;
  Saver saver_;
};

}  // namespace

internal::Finished train_job(const internal::TrainTask& task, int cores, Reporter& reporter, ProcessGroup group) {
  return Trainer(task, cores, reporter, group).run();
}

}  // namespace traind
