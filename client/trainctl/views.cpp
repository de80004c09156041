#include "client/trainctl/views.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <vector>

#include "base/text.h"
#include "client/trainctl/terminal.h"
#include "proto/evaluation.h"
#include "proto/job_state.h"
#include "proto/scores.h"

namespace traind::trainctl {
namespace {

using google::protobuf::Timestamp;
using std::to_string;

constexpr size_t kMostNameColumns = 48;
constexpr size_t kMostLabelColumns = 48;
constexpr size_t kMostReasonColumns = 60;

std::string format_steps(const v1::Job& job) { return fmt::format("{}/{}", job.step(), job.total_steps()); }

std::string format_metric(const v1::Validation& validation, const v1::Job& job) {
  const std::string& metric = job.spec().validation().metric();
  return fmt::format("{} {}", metric, format_score(metric_of(validation, metric).value_or(NAN)));
}

// The job's own metric, and the step that reached it.
std::string format_best(const v1::Job& job) {
  if (!job.has_best_validation()) return "";
  return fmt::format("{} at step {}", format_metric(job.best_validation(), job), job.best_validation().step());
}

std::string format_labels(const v1::JobSpec& spec) {
  const std::map<std::string, std::string> sorted(spec.labels().begin(), spec.labels().end());
  std::string text;
  for (const auto& [key, value] : sorted) text += fmt::format("{}{}={}", text.empty() ? "" : ", ", key, value);
  return text;
}

std::string format_devices(const v1::Job& job) {
  std::vector<std::string> devices;
  for (const v1::Rank& rank : job.ranks())
    devices.push_back((rank.node().empty() ? "" : rank.node() + "/") + rank.device());
  return devices.empty() ? job.device() : fmt::format("{}", fmt::join(devices, ", "));
}

std::string describe_details(const v1::Device& device) {
  const v1::Gpu& gpu = device.gpu();
  Table table;
  table.add_field("  driver", gpu.driver());
  for (const v1::Library& library : gpu.libraries()) {
    table.add_field("  " + library.name(),
                    library.problem().empty() ? library.version() : "not used: " + library.problem());
  }
  table.add_field("  disabled", fmt::format("{}", fmt::join(gpu.disabled(), ", ")));
  if (gpu.context_bytes() > 0) table.add_field("  context", format_bytes(gpu.context_bytes()));
  if (gpu.has_reserve_bytes()) table.add_field("  reserve", format_bytes(gpu.reserve_bytes()) + ", by --gpu-reserve");
  for (const std::string& warning : device.warnings()) table.add_field("  warning", warning);
  return table.to_string();
}

// Neighbours with the same details share one paragraph.
std::string describe_details(const v1::ListDevicesResponse& list) {
  std::string text;
  std::vector<std::string> names;
  for (int index = 0; index < list.devices_size(); ++index) {
    names.push_back(list.devices(index).name());
    const std::string details = describe_details(list.devices(index));
    if (index + 1 < list.devices_size() && describe_details(list.devices(index + 1)) == details) continue;
    if (!details.empty()) text += fmt::format("\n{}\n{}", fmt::join(names, ", "), details);
    names.clear();
  }
  return text;
}

}  // namespace

std::string model_name(const v1::JobSpec& spec) {
  const std::string& onnx = spec.model().onnx();
  if (onnx.starts_with("upload://")) return "uploaded ONNX";
  return onnx.empty() ? spec.model().name() : std::filesystem::path(onnx).filename().string();
}

std::string describe_scores(const v1::Validation& validation, const v1::Job& job) {
  std::string text;
  for (const Score& score : scores_of(validation, job.spec().validation().metric())) {
    text += fmt::format("{} {}  ", printable(score.name), format_score(score.value));
  }
  return fmt::format("{}loss {}  ({} samples)", text, format_loss(validation.loss()), validation.samples());
}

std::string format_time(const Timestamp& time) {
  return fmt::format("{:%Y-%m-%d %H:%M:%S}", fmt::localtime(time.seconds()));
}

std::string format_loss(double loss) { return fmt::format("{:.4f}", loss); }

std::string format_rate(double lr) { return fmt::format("{:.3g}", lr); }

std::string format_speed(double samples_per_second) {
  return fmt::format("{:.{}f} samples/s", samples_per_second, samples_per_second < 100 ? 1 : 0);
}

std::string describe_wait(const v1::DataWait& wait) {
  return fmt::format("{:.0f}% of the time: {}", 100 * wait.share(), printable(wait.advice()));
}

std::string describe_file(const std::string& path, int64_t bytes) {
  return fmt::format("wrote {} ({})", printable(path), format_bytes(bytes));
}

void print_warning(const std::string& warning) { print_note("warning: {}", printable(warning)); }

std::string describe(const v1::Job& job) {
  Table table;
  table.add_field("id", job.id());
  table.add_field("name", printable(job.spec().name()));
  table.add_field("owner", printable(job.owner()));
  table.add_field("labels", printable(format_labels(job.spec())));
  table.add_field("state", state_name(job.state()));
  table.add_field("reason", job.reason());
  if (job.queue_position() > 0) table.add_field("in queue", fmt::format("number {}", job.queue_position()));
  if (job.spec().priority() != 0) table.add_field("priority", to_string(job.spec().priority()));
  if (!is_preemptible(job.spec())) table.add_field("preemptible", "no");
  if (job.preemptions() > 0) table.add_field("preemptions", to_string(job.preemptions()));
  table.add_field("model", printable(model_name(job.spec())));
  if (job.train_samples() > 0) {
    table.add_field("data",
                    fmt::format("{} to train on, {} to validate on", job.train_samples(), job.validation_samples()));
  }
  table.add_field("device", format_devices(job));
  table.add_field("step", format_steps(job));
  if (job.step() > 0) table.add_field("loss", format_loss(job.loss()));
  if (job.state() == v1::JOB_STATE_RUNNING && job.step() > 0) {
    table.add_field("epoch", fmt::format("{}, in phase {}", job.epoch(), job.phase()));
    table.add_field("lr", format_rate(job.lr()));
    table.add_field("speed", format_speed(job.samples_per_second()));
    if (job.has_data_wait()) table.add_field("waits for data", describe_wait(job.data_wait()));
    table.add_field("time left", format_duration(job.eta_seconds()));
  }
  if (job.has_validation()) table.add_field("validation", describe_scores(job.validation(), job));
  if (job.has_best_validation()) table.add_field("best validation", format_best(job) + ", which export gives");
  if (job.skipped_samples() > 0)
    table.add_field("skipped", fmt::format("{} files; see the log", job.skipped_samples()));
  std::string memory = format_bytes(job.planned_bytes()) + " planned";
  if (const int64_t most = job.memory().max_cached_bytes(); most > 0) {
    memory += fmt::format(", at most {} in tensors", format_bytes(most));
  }
  table.add_field("memory", memory);
  if (job.attempt() > 1) table.add_field("attempt", to_string(job.attempt()));
  table.add_field("submitted", format_time(job.create_time()));
  if (job.has_start_time() && job.has_end_time()) {
    table.add_field("took", format_duration(job.end_time().seconds() - job.start_time().seconds()));
  }
  for (const std::string& warning : job.warnings()) table.add_field("warning", warning);
  return table.to_string();
}

Table job_table() {
  Table table;
  table.add({"ID", "NAME", "OWNER", "MODEL", "STATE", "STEP", "BEST VALIDATION", "SUBMITTED", "LABELS", "REASON"});
  return table;
}

std::string describe(const v1::ListJobsResponse& list, Table& table) {
  for (const v1::Job& job : list.jobs()) {
    const std::string_view reason = job.reason();
    table.add({job.id(), fit(printable(job.spec().name()), kMostNameColumns), job.owner(),
               fit(printable(model_name(job.spec())), kMostNameColumns),
               state_name(job.state()) + (job.queue_position() > 0 ? fmt::format(" #{}", job.queue_position()) : ""),
               format_steps(job), format_best(job), format_time(job.create_time()),
               fit(printable(format_labels(job.spec())), kMostLabelColumns),
               fit(printable(reason.substr(0, reason.find('\n'))), kMostReasonColumns)});
  }
  return table.to_string();
}

std::string describe_checkpoints(const v1::ListCheckpointsResponse& list, const v1::Job& job) {
  Table table;
  table.add({"STEP", "SIZE", "VALIDATION", "SAVED", "PATH"});
  for (const v1::Checkpoint& checkpoint : list.checkpoints()) {
    std::string score = checkpoint.has_validation() ? format_metric(checkpoint.validation(), job) : "";
    if (job.has_best_validation() && job.best_validation().step() == checkpoint.step()) score += " (best)";
    table.add({to_string(checkpoint.step()), format_bytes(checkpoint.bytes()), score,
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
  return table.to_string() + describe_details(list);
}

}  // namespace traind::trainctl
