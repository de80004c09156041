#include "server/service/planner.h"

#include <fmt/format.h>
#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "server/launcher/query.h"
#include "server/service/metered_reservation.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using google::protobuf::FieldDescriptor;

constexpr size_t kMaxNameBytes = 128;
constexpr size_t kMaxLabels = 256;
constexpr size_t kMaxSpecBytes = 1 << 20;

// A newer client's field would otherwise be ignored.
void check_known_fields(const google::protobuf::Message& message, const std::string& path) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    refuse("{} has field number {}, which traind {} does not know; is the client newer?", path,
           unknown.field(0).number(), TRAIND_VERSION);
  }
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    const std::string name = path + "." + field->name();
    if (!field->is_repeated()) {
      check_known_fields(reflection.GetMessage(message, field), name);
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      check_known_fields(reflection.GetRepeatedMessage(message, field, i), fmt::format("{}[{}]", name, i));
    }
  }
}

void check_spec(const v1::JobSpec& spec) {
  if (const size_t bytes = spec.ByteSizeLong(); bytes > kMaxSpecBytes) {
    refuse("the job takes {} bytes, and the limit is {}", bytes, format_bytes(kMaxSpecBytes));
  }
  check_name("name", spec.name());
  check_labels(spec.labels());
  check_known_fields(spec, "spec");
}

void check_notify(const v1::JobSpec& spec, const std::vector<std::string>& webhooks) {
  for (const std::string& name : spec.notify()) {
    if (std::ranges::count(webhooks, name) > 0) continue;
    const std::string known = webhooks.empty()
                                  ? "this daemon has none; its operator adds one with traind --webhook NAME=URL"
                                  : fmt::format("this daemon has {}", fmt::join(webhooks, ", "));
    if (name.find('/') != std::string::npos) refuse("notify takes the names of webhooks, not URLs; {}", known);
    refuse("notify: there is no webhook {:?}; {}", name.substr(0, kMaxNameBytes), known);
  }
}

// Returns the first device of each model, as the first CPU has the most cores. The least busy models come first, then
// the largest.
std::vector<v1::Device> one_of_each_model(const std::vector<v1::Device>& devices) {
  std::vector<v1::Device> chosen;
  std::map<std::string, int> fewest_jobs;
  for (const v1::Device& device : devices) {
    const auto [entry, is_new] = fewest_jobs.try_emplace(device.gpu().model(), device.job_ids_size());
    entry->second = std::min(entry->second, device.job_ids_size());
    if (is_new) chosen.push_back(device);
  }
  std::ranges::sort(chosen, {}, [&](const v1::Device& device) {
    return std::pair(fewest_jobs.at(device.gpu().model()), -device.capacity_bytes());
  });
  return chosen;
}

}  // namespace

void check_name(std::string_view what, const std::string& name) {
  if (name.size() > kMaxNameBytes) refuse("{} has {} bytes, and the limit is {}", what, name.size(), kMaxNameBytes);
}

void check_labels(const google::protobuf::Map<std::string, std::string>& labels) {
  if (labels.size() > kMaxLabels) refuse("there are {} labels, and the limit is {}", labels.size(), kMaxLabels);
  for (const auto& [key, value] : labels) {
    if (key.empty()) refuse("a key in labels is empty");
    check_name("a key in labels", key);
  }
}

bool Planner::holds(const fs::path& path) const {
  return std::ranges::any_of(options_.data_roots,
                             [&](const fs::path& root) { return std::ranges::mismatch(root, path).in1 == root.end(); });
}

fs::path Planner::base_folder(const fs::path& beside) const {
  std::error_code absent;
  if (beside.is_absolute() && fs::exists(beside, absent)) {
    fs::path folder = fs::canonical(beside.parent_path(), absent);
    if (holds(folder / beside.filename())) return folder;
  }
  return options_.base_folder;
}

v1::Plan Planner::plan(const v1::PlanJobRequest& request, internal::PlanTask task,
                       const std::vector<v1::Device>& devices, const std::function<void()>& check_wanted) {
  check_spec(request.spec());
  if (request.for_device().empty()) check_notify(request.spec(), options_.webhooks);
  check_name("for_device", request.for_device());
  *task.mutable_spec() = request.spec();
  task.set_base_folder(base_folder(request.job_file()));
  task.mutable_data_roots()->Assign(options_.data_roots.begin(), options_.data_roots.end());
  task.set_for_device(request.for_device());
  task.set_draft(request.draft());
  task.set_picture(request.picture());
  task.set_picture_phase(request.picture_phase());
  if (request.picture_phase() != 0 && !request.picture()) refuse("picture_phase is set, but picture is not");
  if (!request.for_device().empty()) return plan_for(devices.front(), task, check_wanted);
  std::optional<v1::Plan> roomiest;
  const std::vector<v1::Device> choices = one_of_each_model(devices);
  for (const v1::Device& device : choices) {
    try {
      v1::Plan plan = plan_for(device, task, check_wanted);
      if (!misfit(plan)) return plan;
      if (!roomiest || plan.capacity_bytes() > roomiest->capacity_bytes()) roomiest = std::move(plan);
    } catch (const Error& error) {
      const bool another_may_do = error.code() == ErrorCode::kFailedPrecondition;  // For memory, or a precision.
      if (!another_may_do || (&device == &choices.back() && !roomiest)) throw;
    }
  }
  return *roomiest;
}

v1::Plan Planner::plan_for(const v1::Device& device, const internal::PlanTask& task,
                           const std::function<void()>& check_wanted) {
  internal::DaemonMessage message;
  *message.mutable_plan() = task;
  if (task.for_device().empty()) *message.mutable_plan()->mutable_device() = device;

  const Turns::Turn turn = turns_.take(check_wanted);
  const auto deadline = std::chrono::steady_clock::now() + options_.timeout;
  const auto check = [&] {
    check_wanted();
    if (std::chrono::steady_clock::now() > deadline) {
      fail(ErrorCode::kResourceExhausted, "planning took more than {:g} s, which is the limit; can the data be read?",
           std::chrono::duration<double>(options_.timeout).count());
    }
  };
  // Whichever device the plan is for, planning takes host memory.
  const v1::Device emptiest = std::ranges::max(
      scheduler_.devices(), {}, [](const v1::Device& one) { return one.capacity_bytes() - one.reserved_bytes(); });
  const DataCache cache{task.folders().cache(), task.folders().cache_limit_bytes()};
  MeteredReservation reservation(scheduler_, emptiest.name(), cache, check);
  v1::Plan plan = run_query(launcher_, std::move(message), device, "planned the job",
                            {check, std::bind_front(&MeteredReservation::cover, &reservation)})
                      .plan();
  if (!plan.estimate()) {
    plan.set_device(device.name());
    plan.set_gpu_model(device.gpu().model());
    plan.set_capacity_bytes(device.capacity_bytes());
  }
  return plan;
}

std::optional<std::string> Planner::misfit(const v1::Plan& plan) const {
  if (plan.peak_bytes() <= plan.capacity_bytes()) {
    if (plan.estimate() || plan.host_bytes() <= options_.host_bytes) return std::nullopt;
    return fmt::format("the job needs {} of host memory, and there is {}", format_bytes(plan.host_bytes()),
                       format_bytes(options_.host_bytes));
  }
  const auto& phases = plan.phases();
  const auto largest = std::ranges::max_element(phases, {}, &v1::PhasePlan::peak_bytes);
  std::string culprit = "the job";
  if (largest != phases.end()) {
    const std::string size = largest->shape().empty() ? "" : fmt::format("size {}, ", fmt::join(largest->shape(), "x"));
    culprit = fmt::format("phase {} ({}batch {})", largest - phases.begin() + 1, size, largest->batch());
  }
  return fmt::format("{} needs {} ({} bytes), and {} has {}; use a smaller batch or size", culprit,
                     format_bytes(plan.peak_bytes()), plan.peak_bytes(), plan.device(),
                     format_bytes(plan.capacity_bytes()));
}

}  // namespace traind
