#include "worker/config/task_defaults.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "worker/config/data_defaults.h"
#include "worker/config/defaults.h"
#include "worker/config/named_inputs.h"

namespace traind {
namespace {

std::vector<const TaskDef*> tasks_left(const v1::JobSpec& job, const Model& model) {
  return possible_tasks(model, job.task(), job.loss().name());
}

void resolve_metric(v1::ValidationSpec& validation, const TaskDef& task, const std::vector<std::string>& own_scores) {
  if (!validation.has_metric()) validation.set_metric(std::string(task.metric));
  const std::string& metric = validation.metric();
  if (metric != "loss" && std::ranges::count(own_scores, metric) > 0) return resolve_own_mode(validation);
  const ScoreDef* score = task.find_score(metric);
  if (score == nullptr && metric != "loss") {
    std::vector<std::string> names = own_scores;
    for (const ScoreDef& other : task.scores) names.emplace_back(other.name);
    if (own_scores.empty()) names.emplace_back("loss");
    refuse("validation.metric cannot be {:?}; did you mean {:?}? The task {:?} has {}", metric, nearest(metric, names),
           task.name, fmt::join(names, ", "));
  }
  const bool is_error = score == nullptr || score->is_error;
  const std::string mode = is_error ? "min" : "max";
  if (validation.has_mode() && validation.mode() != mode) {
    refuse("validation.mode is {:?}, and {} is best at its {}; remove it", validation.mode(), metric, mode);
  }
  validation.set_mode(mode);
  if (validation.target() < 0 && !task.has_own_loss()) {
    refuse("validation.target must be at least 0, not {}", validation.target());
  }
  if (!is_error && validation.target() > 1) {
    refuse("validation.target is {}, and {} runs from 0 to 1", validation.target(), metric);
  }
}

}  // namespace

std::string_view requested_target(const v1::JobSpec& job, const Model& model) {
  const std::vector<const TaskDef*> tasks = tasks_left(job, model);
  return tasks.size() == 1 ? tasks.front()->target : std::string_view();
}

const TaskDef& resolve_task(v1::JobSpec& job, const Model& model, const DatasetInfo& train) {
  const std::vector<const TaskDef*> tasks = tasks_left(job, model);
  const auto found = std::ranges::find_if(
      tasks, [&](const TaskDef* task) { return task->has_own_loss() || train.schema.has(task->target); });
  if (found != tasks.end()) {
    job.set_task(std::string((*found)->name));
    return **found;
  }
  const std::string subject = job.has_task()          ? fmt::format("task is {:?}, which", job.task())
                              : job.loss().has_name() ? fmt::format("loss.name is {:?}, which", job.loss().name())
                                                      : model.name;
  refuse("{} needs {}, and data.train has {}", subject, describe_target(tasks.front()->target),
         describe_target(train.schema.fields.back().name));
}

const TaskDef& task_of(const v1::JobSpec& job, const Model& model) { return *tasks_left(job, model).front(); }

void resolve_validation(v1::JobSpec& job, const Model& model, const StepConfig* step, Warnings& warnings) {
  const TaskDef& task = task_of(job, model);
  v1::ValidationSpec& validation = *job.mutable_validation();
  if (task.validate_volumes == nullptr || (model.spatial_axes != 3 && !format_of(job).resamples())) {
    drop_field(validation, "validation.", "overlap", false, "only volumes and the masks format have sliding windows",
               warnings);
  } else if (!validation.has_overlap()) {
    validation.set_overlap(kDefaultOverlap);
  }
  if (step == nullptr) {
    constexpr std::string_view kWhy = "there is no validation set (data.validation or data.validation_fraction)";
    for (const char* name : {"target", "patience"}) drop_field(validation, "validation.", name, false, kWhy, warnings);
    for (const char* name : {"every_epochs", "skip_until_epoch", "metric", "mode"}) {
      drop_field(validation, "validation.", name, true, kWhy, warnings);
    }
    if (!validation.has_overlap()) job.clear_validation();  // Predicting has windows too.
    return;
  }
  // Patience counts validations, so with it they must not depend on the timing.
  if (!validation.has_every_epochs() && (!awaits_timing(job) || validation.has_patience()))
    validation.set_every_epochs(1);
  validation.set_skip_until_epoch(validation.skip_until_epoch());
  resolve_metric(validation, task, step->score_names);
}

void check_metric_can_vary(const v1::JobSpec& job, const TaskDef& task) {
  const ScoreDef* score = task.find_score(job.validation().metric());
  if (score == nullptr || job.model().num_classes() >= score->least_outputs) return;
  refuse(R"(validation.metric is {:?}, which is always 1 with {} classes; use {:?} or "loss")", score->name,
         job.model().num_classes(), task.metric);
}

}  // namespace traind
