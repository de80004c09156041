#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cctype>

#include "base/bucket_uri.h"
#include "base/path_pattern.h"
#include "base/text.h"
#include "base/utf8.h"
#include "base/wide_folders.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/output_file.h"
#include "client/trainctl/results.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

std::string whole_path_of(const std::string& path) {
  if (is_bucket_uri(path)) return BucketUri::parse_plain(path).text();
  if (!fs::exists(path) && !has_pattern_letters(path)) refuse("{}: there is no such folder or file", path);
  // A table's photos lie beside it, even where it is a link.
  const fs::path named = fs::absolute(path);
  return fs::is_directory(named) ? fs::canonical(named) : fs::weakly_canonical(named.parent_path()) / named.filename();
}

// What the user has chosen. Paths become absolute, as a relative one would start elsewhere if the job file lay under no
// data root.
v1::JobSpec choices_in(const Arguments& arguments) {
  const std::string data = whole_path_of(arguments.path);
  if (valid_utf8(data) != data) refuse("{}: the path is not UTF-8, so a job file cannot hold it", data);
  v1::JobSpec spec;
  spec.mutable_data()->set_train(data);
  for (const std::string& assignment : arguments.assignments) {
    apply_assignments(spec, {&assignment, 1});
    // Weights that are left out would be chosen.
    if (assignment.starts_with("model.weights=")) spec.mutable_model()->set_weights(spec.model().weights());
  }
  const auto anchor = [](std::string* path) {
    if (!path->empty() && path->find("://") == std::string::npos) *path = fs::absolute(*path);
  };
  if (spec.model().has_onnx()) anchor(spec.mutable_model()->mutable_onnx());
  if (spec.model().has_weights()) anchor(spec.mutable_model()->mutable_weights());
  if (spec.data().has_validation()) anchor(spec.mutable_data()->mutable_validation());
  if (spec.data().has_root()) anchor(spec.mutable_data()->mutable_root());
  return spec;
}

// The folder's training and validation sets may be links, which the job will then name.
std::vector<fs::path> roots_for(const v1::JobSpec& chosen) {
  std::vector<fs::path> roots = data_roots_for(JobSource{chosen});
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(chosen.data().train(), absent)) {
    std::string name = entry.path().filename();
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    if (!entry.is_symlink(absent) || !(name.starts_with("train") || name.starts_with("val"))) continue;
    if (const fs::path target = fs::canonical(entry, absent); !absent && !is_wide_folder(target))
      roots.push_back(target);
  }
  return roots;
}

v1::Plan plan_of(Connection& connection, const v1::JobSpec& spec, bool drafts) {
  v1::PlanJobRequest request;
  *request.mutable_spec() = spec;
  request.set_draft(drafts);
  v1::Plan plan = connection.call([&](const Client& client) { return client.plan(request); });
  check_accepted(plan);
  return plan;
}

// A spec cannot say that a field is to stay unset, so those that --set clears are taken out of the draft here.
v1::JobSpec without_cleared(v1::JobSpec draft, std::span<const std::string> assignments) {
  for (const std::string& assignment : assignments) {
    if (assignment.ends_with("=null")) apply_assignments(draft, {&assignment, 1});
  }
  return draft;
}

// With only the fields that are set.
std::string job_file_text(const v1::JobSpec& spec) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string text;
  std::ignore = google::protobuf::util::MessageToJsonString(spec, &text, options);
  return text;
}

}  // namespace

ExitStatus init(const Arguments& arguments) {
  const std::string path = arguments.output.empty() ? "job.json" : arguments.output;
  if (path != "-") {
    if (fs::exists(fs::symlink_status(path))) refuse("{} is there already; remove it, or name another with -o", path);
    const OutputFile trial(path);  // A bad path is found now, not after the scan.
  }
  const v1::JobSpec chosen = choices_in(arguments);
  Connection connection(arguments.location, Purpose::kPlan, roots_for(chosen));
  v1::Plan plan = plan_of(connection, chosen, true);
  const v1::JobSpec spec = without_cleared(plan.draft(), arguments.assignments);
  if (job_file_text(spec) != job_file_text(plan.draft())) plan = plan_of(connection, spec, false);
  for (const std::string& warning : plan.warnings()) print_warning(warning);
  const std::string length = plan.total_steps() > 0 ? fmt::format("{} steps and ", plan.total_steps()) : "";
  print_note("{}: {} samples to train on and {} to validate on; {} takes {}{} on {}", plan.spec().data().format(),
             plan.phases(0).train_samples(), plan.phases(0).validation_samples(), printable(model_name(spec)), length,
             format_bytes(plan.peak_bytes()), plan.device());
  if (path == "-") {
    arguments.json ? print_json(spec) : print_result(job_file_text(spec));
    return kDone;
  }
  OutputFile output(path);
  output.write(job_file_text(spec));
  output.commit();
  arguments.json ? print_json({{"path", path}})
                 : print_result(fmt::format("wrote {0}; train it with `trainctl run {0}`\n", printable(path)));
  return kDone;
}

}  // namespace traind::trainctl
