#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "base/utf8.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/data_survey.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/output_file.h"
#include "client/trainctl/results.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPhotoWeights = "hf://timm/resnet18.a1_in1k";
constexpr size_t kNameBytes = 100;
constexpr int kLeastBatch = 2;  // Batch norm needs more than one value.
constexpr int kLeastStepsPerEpoch = 4;

// A U-Net that is small enough to try on a CPU. Its patches fit into the volumes, and arrays are taken whole.
void choose_unet(const DataSurvey& data, v1::JobSpec& spec) {
  const uint64_t shortest = data.extents.empty() ? 64 : std::ranges::min(data.extents);
  int levels = std::clamp(static_cast<int>(std::bit_width(shortest)) - 3, 2, 4);
  if (data.format == "volumes") {
    spec.set_size(static_cast<int>(std::clamp<uint64_t>(std::bit_floor(shortest), 8, 64)));
  } else {
    for (const uint64_t extent : data.extents) levels = std::min(levels, std::countr_zero(extent) + 1);
  }
  spec.mutable_model()->set_name("unet3d");
  for (int level = 0; level < levels; ++level) spec.mutable_model()->add_filters(16 << level);
  spec.set_epochs(20);
  spec.mutable_optimizer()->set_lr(0.003);
}

v1::JobSpec first_draft(const DataSurvey& data, const fs::path& folder) {
  for (const std::string& path : {data.train.string(), data.validation.string()}) {
    if (valid_utf8(path) != path) refuse("{}: the path is not UTF-8, so a job file cannot hold it", path);
  }
  v1::JobSpec spec;
  spec.set_name(valid_utf8(fs::canonical(folder).filename().string().substr(0, kNameBytes)));
  spec.mutable_data()->set_format(data.format);
  // Absolute, as a relative path would start elsewhere if the job file lay under no data root.
  spec.mutable_data()->set_train(data.train);
  if (data.validation.empty()) {
    spec.mutable_data()->set_validation_fraction(0.1);
  } else {
    spec.mutable_data()->set_validation(data.validation);
  }
  if (data.format == "volumes" || !data.extents.empty()) {
    choose_unet(data, spec);
  } else {
    spec.mutable_model()->set_name("resnet18");
    spec.set_epochs(5);
  }
  return spec;
}

// The user's choices replace the guesses, and those that were made for another model.
v1::JobSpec with_choices(v1::JobSpec spec, std::span<const std::string> assignments) {
  v1::JobSpec chosen;
  apply_assignments(chosen, assignments);
  if (chosen.model().has_onnx() || (chosen.model().has_name() && chosen.model().name() != spec.model().name())) {
    spec.clear_model();
    spec.clear_optimizer();
  }
  if (!chosen.phases().empty()) spec.clear_epochs();
  if (!chosen.shape().empty()) spec.clear_size();
  apply_assignments(spec, assignments);
  v1::ModelSpec& model = *spec.mutable_model();
  const auto anchored = [](const std::string& path) {
    return path.find("://") == std::string::npos ? fs::absolute(path).string() : path;
  };
  if (!model.onnx().empty()) model.set_onnx(anchored(model.onnx()));
  if (!model.weights().empty()) model.set_weights(anchored(model.weights()));
  return spec;
}

v1::Plan plan_of(Connection& connection, const v1::JobSpec& spec) {
  v1::PlanJobRequest request;
  *request.mutable_spec() = spec;
  v1::Plan plan = connection.call([&](const Client& client) { return client.plan(request); });
  check_accepted(plan);
  return plan;
}

// The usual one, unless the data or the device's memory is too small for it.
int choose_batch(Connection& connection, v1::JobSpec spec) {
  spec.set_batch(kLeastBatch);
  int batch = spec.model().name() == "unet3d" || spec.data().format() == "volumes" ? kLeastBatch : 32;
  const v1::Plan plan = plan_of(connection, spec);
  for (const v1::PhasePlan& phase : plan.phases()) {
    batch = std::min({batch, phase.train_samples() / kLeastStepsPerEpoch, phase.max_batch()});
  }
  return static_cast<int>(std::bit_floor<unsigned>(std::max(batch, kLeastBatch)));
}

void try_pretrained_weights(Connection& connection, v1::JobSpec& spec) {
  spec.mutable_model()->set_weights(kPhotoWeights);
  try {
    plan_of(connection, spec);
  } catch (const Error& error) {
    spec.mutable_model()->clear_weights();
    print_warning(fmt::format("the job starts from random weights, which need far more photos: {}", error.what()));
  }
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
  v1::JobSpec spec = with_choices(first_draft(survey_data(arguments.path), arguments.path), arguments.assignments);
  Connection connection(arguments.location, Purpose::kPlan, data_roots_for(JobSource{spec}));
  if (!spec.has_batch()) spec.set_batch(choose_batch(connection, spec));
  const bool has_chosen_weights = std::ranges::any_of(
      arguments.assignments, [](const std::string& assignment) { return assignment.starts_with("model.weights="); });
  if (spec.data().format() == "image_folder" && spec.model().name() == "resnet18" && !spec.model().has_weights() &&
      !has_chosen_weights) {
    try_pretrained_weights(connection, spec);
  }

  const v1::Plan plan = plan_of(connection, spec);
  for (const std::string& warning : plan.warnings()) print_warning(warning);
  print_note("{}: {} samples to train on and {} to validate on; {} takes {} steps and {} on {}", spec.data().format(),
             plan.phases(0).train_samples(), plan.phases(0).validation_samples(), printable(model_name(spec)),
             plan.total_steps(), format_bytes(plan.peak_bytes()), plan.device());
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
