#include "worker/train/time_limit.h"

#include <fmt/format.h>

#include <algorithm>

#include "worker/config/defaults.h"

namespace traind {
namespace {

using Clock = std::chrono::steady_clock;

// The share of max_seconds that is spent on timing steps, and the most that it may be.
constexpr double kTimingShare = 0.08;
constexpr double kMostTimingSeconds = 60;
// The first steps fault pages in, and find their batches prefetched.
constexpr int kUntimedSteps = 2;
// Sealing checkpoints and recording steps take a little from the steps beside them, which the timing does not see.
constexpr double kPlannedShare = 0.97;
// Unless the job says how often to validate. Each validation may bring a checkpoint, which cannot be foreseen.
constexpr int64_t kMostValidations = 20;
constexpr double kMostValidatingShare = 0.15;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// As in training, a step is queued before the one before it is read.
std::optional<double> time_step(Stage& stage, double seconds, int64_t most_steps, const ProcessGroup& group,
                                const std::function<bool()>& is_wanted) {
  const auto queue = [&] { return stage.stepper.queue(stage.next_batch(), 0, is_wanted); };
  for (int step = 0; step < kUntimedSteps; ++step) stage.stepper.result(queue());
  const Clock::time_point start = Clock::now();
  Ticket latest = queue();
  for (int steps = 1;; ++steps) {
    const bool has_enough = seconds_since(start) >= seconds || steps > most_steps / 10;
    const auto [is_enough, is_unwanted] = group.any(has_enough, !is_wanted());
    if (is_enough || is_unwanted) {
      stage.stepper.result(latest);
      return is_unwanted ? std::nullopt : std::optional(seconds_since(start) / steps);
    }
    stage.stepper.result(std::exchange(latest, queue()));
  }
}

// The running time of a job from one step to another.
class Forecast {
 public:
  Forecast(const v1::JobSpec& spec, const Phase& phase, const Costs& costs, int64_t first_step)
      : spec_(spec), per_epoch_(phase.train.batches_per_epoch()), costs_(costs), first_step_(first_step) {}

  double seconds_until(int64_t step) const {
    const v1::CheckpointSpec& checkpoint = spec_.checkpoint();
    const double training = (step - first_step_) * costs_.step;
    const double validations = validations_before(step) - validations_before(first_step_ + 1);
    double saves = checkpoint.keep_best() > 0 ? validations / 2 : 0;  // About half of them find a new best.
    if (checkpoint.every_steps() > 0) saves += static_cast<double>(step - first_step_) / checkpoint.every_steps();
    if (checkpoint.every_seconds() > 0) saves += training / checkpoint.every_seconds();
    saves = std::min<double>(saves, step - first_step_ - 1);
    return training + (validations + 1) * costs_.validation + (saves + 1) * costs_.checkpoint;
  }

  // The last step within `seconds`, but at least one after the first and at most `most`.
  int64_t last_step_within(double seconds, int64_t most) const {
    int64_t least = first_step_ + 1;
    while (least < most) {
      const int64_t middle = least + (most - least + 1) / 2;
      if (seconds_until(middle) <= seconds) {
        least = middle;
      } else {
        most = middle - 1;
      }
    }
    return least;
  }

 private:
  // Those that follow the steps before `step`, by the rule of validates_after.
  int64_t validations_before(int64_t step) const {
    const v1::ValidationSpec& validation = spec_.validation();
    if (!validation.has_every_epochs()) return 0;
    const int64_t skipped = std::max(validation.skip_until_epoch() - 1, 0) / validation.every_epochs();
    return std::max<int64_t>((step - 1) / per_epoch_ / validation.every_epochs() - skipped, 0);
  }

  const v1::JobSpec& spec_;
  int64_t per_epoch_;
  Costs costs_;
  int64_t first_step_;
};

int32_t epochs_between_validations(const Costs& costs, double epoch_seconds, double seconds) {
  const double affordable = kMostValidatingShare * seconds / (costs.validation + costs.checkpoint);
  const double validations = std::clamp<double>(affordable, 1, kMostValidations);
  return static_cast<int32_t>(std::clamp<double>(std::ceil(seconds / epoch_seconds / validations), 1, INT32_MAX));
}

}  // namespace

std::optional<Costs> measure_costs(Stage& stage, double max_seconds, int64_t most_steps, const ProcessGroup& group,
                                   const std::function<void()>& save, const std::function<bool()>& is_wanted) {
  const double seconds = std::min(kTimingShare * max_seconds, kMostTimingSeconds);
  const std::optional<double> step = time_step(stage, seconds, most_steps, group, is_wanted);
  if (!step) return std::nullopt;
  const double validation = stage.validator ? stage.validator->estimate_seconds(seconds / 4, is_wanted) : 0;
  const Clock::time_point start = Clock::now();
  if (group.leads()) save();
  std::array sums{*step, validation, seconds_since(start)};
  group.all_reduce(sums);
  return Costs{sums[0] / group.size(), sums[1] / group.size(), sums[2]};
}

v1::JobSpec fit_to_time(const Recipe& recipe, const Costs& costs, double seconds, int64_t first_step,
                        Warnings& warnings) {
  const Phase& phase = recipe.phases.front();
  const int64_t per_epoch = phase.train.batches_per_epoch();
  v1::JobSpec spec = recipe.spec;
  if (phase.validation && !spec.validation().has_every_epochs()) {
    const double training = std::min(seconds, (phase.steps - first_step) * costs.step);
    spec.mutable_validation()->set_every_epochs(epochs_between_validations(costs, per_epoch * costs.step, training));
  }
  const Forecast forecast(spec, phase, costs, first_step);
  const int64_t steps = forecast.last_step_within(kPlannedShare * seconds, phase.steps);
  if (forecast.seconds_until(steps) > seconds) {
    warnings.push_back(fmt::format("max_seconds is {}, which is too short for a single step; the job takes one anyway",
                                   spec.max_seconds()));
  }
  spec.clear_epochs();
  spec.set_steps(steps);

  const double epochs = static_cast<double>(steps) / per_epoch;
  if (spec.schedule().warmup_epochs() > epochs) {
    warnings.push_back(
        fmt::format("only {:.3g} epochs fit into max_seconds, so the warm-up takes half of those, not {}", epochs,
                    spec.schedule().warmup_epochs()));
    spec.mutable_schedule()->set_warmup_epochs(epochs / 2);
  }
  resolve_warmup(spec, epochs, warnings);
  return spec;
}

}  // namespace traind
