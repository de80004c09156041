#include "client/trainctl/views.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <vector>

#include "base/text.h"
#include "client/trainctl/terminal.h"
#include "proto/job_state.h"

namespace traind::trainctl {
namespace {

using google::protobuf::Timestamp;
using std::to_string;

constexpr size_t kMostNameColumns = 32;
constexpr size_t kMostReasonColumns = 60;

std::string format_time(const Timestamp& time) {
  return fmt::format("{:%Y-%m-%d %H:%M:%S}", fmt::localtime(time.seconds()));
}

std::string format_loss(double loss) { return fmt::format("{:.4f}", loss); }

std::string format_rate(double lr) { return fmt::format("{:.3g}", lr); }

std::string format_steps(const v1::Job& job) { return fmt::format("{}/{}", job.step(), job.total_steps()); }

// A regression has no accuracy.
bool has_accuracy(const v1::Validation& validation) { return validation.top5() > 0; }

std::string headline_score(const v1::Validation& validation) {
  if (validation.samples() == 0) return "";
  return has_accuracy(validation) ? fmt::format("top1 {:.4f}", validation.top1())
                                  : "loss " + format_loss(validation.loss());
}

std::string format_labels(const v1::JobSpec& spec) {
  const std::map<std::string, std::string> sorted(spec.labels().begin(), spec.labels().end());
  std::string text;
  for (const auto& [key, value] : sorted) text += fmt::format("{}{}={}", text.empty() ? "" : ", ", key, value);
  return text;
}

// A label and a value that may have several lines. Adds nothing if the value is empty.
void add_field(Table& table, std::string label, std::string_view value) {
  while (!value.empty()) {
    const std::string_view line = value.substr(0, value.find('\n'));
    table.add({std::exchange(label, ""), std::string(line)});
    value.remove_prefix(std::min(value.size(), line.size() + 1));
  }
}

}  // namespace

std::string describe_scores(const v1::Validation& validation) {
  const std::string accuracy =
      has_accuracy(validation) ? fmt::format("top1 {:.4f}  top5 {:.4f}  ", validation.top1(), validation.top5()) : "";
  return fmt::format("{}loss {}  ({} samples)", accuracy, format_loss(validation.loss()), validation.samples());
}

std::string format_speed(double samples_per_second) {
  return fmt::format("{:.{}f} samples/s", samples_per_second, samples_per_second < 100 ? 1 : 0);
}

void print_warning(const std::string& warning) { print_note("warning: {}", printable(warning)); }

std::string describe(const v1::Job& job) {
  Table table;
  add_field(table, "id", job.id());
  add_field(table, "name", printable(job.spec().name()));
  add_field(table, "labels", printable(format_labels(job.spec())));
  add_field(table, "state", state_name(job.state()));
  add_field(table, "reason", job.reason());
  add_field(table, "model", job.spec().model().name());
  add_field(table, "device", job.device());
  add_field(table, "step", format_steps(job));
  if (job.step() > 0) add_field(table, "loss", format_loss(job.loss()));
  if (job.state() == v1::JOB_STATE_RUNNING && job.step() > 0) {
    add_field(table, "epoch", fmt::format("{}, in phase {}", job.epoch(), job.phase()));
    add_field(table, "lr", format_rate(job.lr()));
    add_field(table, "speed", format_speed(job.samples_per_second()));
    add_field(table, "time left", format_duration(job.eta_seconds()));
  }
  if (job.has_validation()) add_field(table, "validation", describe_scores(job.validation()));
  if (job.skipped_samples() > 0)
    add_field(table, "skipped", fmt::format("{} files; see the log", job.skipped_samples()));
  std::string memory = format_bytes(job.planned_bytes()) + " planned";
  if (const int64_t most = job.memory().max_cached_bytes(); most > 0) {
    memory += fmt::format(", at most {} in tensors", format_bytes(most));
  }
  add_field(table, "memory", memory);
  if (job.attempt() > 1) add_field(table, "attempt", to_string(job.attempt()));
  add_field(table, "submitted", format_time(job.create_time()));
  if (job.has_start_time() && job.has_end_time()) {
    add_field(table, "took", format_duration(job.end_time().seconds() - job.start_time().seconds()));
  }
  for (const std::string& warning : job.warnings()) add_field(table, "warning", warning);
  return table.to_string();
}

std::string describe(const v1::Plan& plan) {
  Table summary;
  add_field(summary, "model", fmt::format("{}, {} parameters", plan.spec().model().name(), plan.parameters()));
  add_field(summary, "device", plan.device() + (plan.gpu_model().empty() ? "" : ", " + plan.gpu_model()));
  add_field(summary, "precision", plan.spec().precision());
  add_field(summary, "steps", to_string(plan.total_steps()));
  add_field(summary, "peak memory", format_bytes(plan.peak_bytes()));
  add_field(summary, "least memory", format_bytes(plan.min_bytes()));
  if (plan.host_bytes() > 0) add_field(summary, "host memory", format_bytes(plan.host_bytes()));
  for (const std::string& warning : plan.warnings()) add_field(summary, "warning", warning);

  Table phases;
  phases.add({"PHASE", "EPOCHS", "STEPS", "SAMPLES", "SHAPE", "BATCH", "PEAK", "STATE", "ARENA", "DATA", "RESERVE",
              "GFLOP/STEP"});
  int number = 0;
  for (const v1::PhasePlan& phase : plan.phases()) {
    phases.add({to_string(++number), to_string(phase.epochs()), to_string(phase.steps()),
                fmt::format("{}+{}", phase.train_samples(), phase.validation_samples()),
                fmt::format("{}", fmt::join(phase.shape(), "x")), to_string(phase.batch()),
                format_bytes(phase.peak_bytes()), format_bytes(phase.state_bytes()), format_bytes(phase.arena_bytes()),
                format_bytes(phase.data_bytes()), format_bytes(phase.reserve_bytes()),
                fmt::format("{:.2f}", phase.step_flops() / 1e9)});
  }
  return summary.to_string() + '\n' + phases.to_string();
}

std::string describe(const v1::ListJobsResponse& list) {
  Table table;
  table.add({"ID", "NAME", "MODEL", "STATE", "STEP", "VALIDATION", "SUBMITTED", "REASON"});
  for (const v1::Job& job : list.jobs()) {
    const std::string_view reason = job.reason();
    table.add({job.id(), fit(printable(job.spec().name()), kMostNameColumns), job.spec().model().name(),
               state_name(job.state()), format_steps(job), headline_score(job.validation()),
               format_time(job.create_time()),
               fit(printable(reason.substr(0, reason.find('\n'))), kMostReasonColumns)});
  }
  return table.to_string();
}

std::string describe(const v1::History& history) {
  std::map<int, std::string> scores;
  for (const v1::Validation& validation : history.validations())
    scores[validation.step()] = describe_scores(validation);
  Table table;
  table.add({"STEP", "LOSS", "LR", "SECONDS", "VALIDATION"});
  for (const v1::StepRecord& step : history.steps()) {
    const auto score = scores.find(step.step());
    table.add({to_string(step.step()), format_loss(step.loss()), format_rate(step.lr()),
               fmt::format("{:.1f}", step.elapsed_seconds()), score == scores.end() ? "" : score->second});
  }
  return table.to_string();
}

std::string describe(const v1::ListCheckpointsResponse& list) {
  Table table;
  table.add({"STEP", "SIZE", "VALIDATION", "SAVED", "PATH"});
  for (const v1::Checkpoint& checkpoint : list.checkpoints()) {
    table.add({to_string(checkpoint.step()), format_bytes(checkpoint.bytes()), headline_score(checkpoint.validation()),
               format_time(checkpoint.create_time()), checkpoint.path()});
  }
  return table.to_string();
}

std::string describe(const v1::ListDevicesResponse& list) {
  Table table;
  table.add({"DEVICE", "CORES", "CAPACITY", "RESERVED", "JOBS", "DESCRIPTION"});
  for (const v1::Device& device : list.devices()) {
    table.add({device.name(), to_string(device.cores_size()), format_bytes(device.capacity_bytes()),
               format_bytes(device.reserved_bytes()), fmt::format("{}", fmt::join(device.job_ids(), ",")),
               device.description()});
  }
  return table.to_string();
}

}  // namespace traind::trainctl
