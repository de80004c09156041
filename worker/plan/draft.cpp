#include "worker/plan/draft.h"

#include <algorithm>
#include <bit>

#include "base/utf8.h"
#include "engine/data/survey.h"
#include "worker/config/data_defaults.h"
#include "worker/config/job_model.h"
#include "worker/config/network_defaults.h"
#include "worker/plan/planner.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPhotoModel = "resnet18";
constexpr const char* kPhotoWeights = "hf://timm/resnet18.a1_in1k";
constexpr const char* kMaskModel = "unet";
constexpr const char* kBoxModel = "detector";
constexpr double kSeconds = 600;
constexpr size_t kNameBytes = 100;
constexpr int kLeastBatch = 2;  // Batch norm needs more than one value.
constexpr int kUsualBatch = 32;
constexpr int kLeastStepsPerEpoch = 4;

v1::JobSpec first_draft(const FoundData& data, const fs::path& named) {
  for (const std::string& path : {data.sets.train.string(), data.sets.validation.string()}) {
    if (valid_utf8(path) != path) refuse("{}: the path is not UTF-8, so a job file cannot hold it", path);
  }
  v1::JobSpec spec;
  spec.set_name(valid_utf8(named.filename().string().substr(0, kNameBytes)));
  spec.mutable_data()->set_format(std::string(data.format->name));
  // Absolute, as a relative path would start elsewhere if the job file lay under no data root.
  spec.mutable_data()->set_train(data.sets.train);
  if (!data.sets.validation.empty()) {
    spec.mutable_data()->set_validation(data.sets.validation);
  } else if (!data.format->may_hold_split) {
    spec.mutable_data()->set_validation_fraction(0.1);
  }
  if (data.format->resamples() || !data.sets.extents.empty()) {
    spec.mutable_model()->set_name(kMaskModel);
    spec.set_max_seconds(kSeconds);
  } else if (data.format->letterboxes()) {
    spec.mutable_model()->set_name(kBoxModel);
    spec.set_max_seconds(kSeconds);
  } else {
    spec.mutable_model()->set_name(kPhotoModel);
    spec.set_epochs(5);
  }
  return spec;
}

// The user's choices replace the guesses, and those that were made for another model.
v1::JobSpec with_choices(v1::JobSpec spec, v1::JobSpec chosen) {
  if (chosen.model().has_onnx() || (chosen.model().has_name() && chosen.model().name() != spec.model().name())) {
    spec.clear_model();
  }
  if (!chosen.phases().empty() || chosen.has_steps() || chosen.has_max_seconds()) spec.clear_epochs();
  if (!chosen.phases().empty() || chosen.has_steps() || chosen.has_epochs()) spec.clear_max_seconds();
  chosen.mutable_data()->clear_train();
  *spec.mutable_data() = merged_data(spec.data(), chosen.data());
  chosen.clear_data();
  spec.MergeFrom(chosen);
  if (spec.model().weights().empty()) spec.mutable_model()->clear_weights();
  return spec;
}

// Weights that do not say what they are for are taken to suit the draft's model.
void name_after_weights(v1::JobSpec& spec, const internal::PlanTask& task) {
  Locations locations = locations_of(task);
  locations.base = task.base_folder();
  v1::JobSpec placed = spec;
  resolve_weights_path(placed, locations);
  const std::shared_ptr<const WeightsFile> weights = starting_weights(placed, locations);
  if (weights && !weights->architecture.empty()) inherit_name(*spec.mutable_model(), *weights);
}

v1::Plan plan_of(const v1::JobSpec& spec, internal::PlanTask task, int cores) {
  *task.mutable_spec() = spec;
  v1::Plan plan = plan_job(task, cores);
  *plan.mutable_draft() = spec;
  return plan;
}

// The usual one, unless the data or the device's memory is too small for it.
int choose_batch(v1::JobSpec spec, const FoundData& data, const internal::PlanTask& task, int cores) {
  spec.set_batch(kLeastBatch);
  int batch = data.format->resamples() || !data.sets.extents.empty() ? kLeastBatch : kUsualBatch;
  const v1::Plan plan = plan_of(spec, task, cores);
  for (const v1::PhasePlan& phase : plan.phases()) {
    batch = std::min({batch, phase.train_samples() / kLeastStepsPerEpoch, phase.max_batch()});
  }
  return static_cast<int>(std::bit_floor<unsigned>(std::max(batch, kLeastBatch)));
}

v1::Plan plan_with_pretrained_weights(v1::JobSpec spec, const internal::PlanTask& task, int cores) {
  spec.mutable_model()->set_weights(kPhotoWeights);
  try {
    return plan_of(spec, task, cores);
  } catch (const Error& error) {
    spec.mutable_model()->clear_weights();
    v1::Plan plan = plan_of(spec, task, cores);
    plan.add_warnings(
        valid_utf8(fmt::format("the job starts from random weights, which need far more photos: {}", error.what())));
    return plan;
  }
}

}  // namespace

v1::Plan plan_draft(const internal::PlanTask& task, int cores) {
  const v1::JobSpec& chosen = task.spec();
  if (chosen.data().train().empty()) refuse("data.train is required: it says which folder or table to draft a job for");
  const fs::path path = absolute_path(task.base_folder(), chosen.data().train());
  const FoundData data = about("data.train", [&] { return survey_data(locations_of(task).roots, path); });
  v1::JobSpec spec = with_choices(first_draft(data, path), chosen);
  if (!chosen.model().has_name() && spec.model().name() == kPhotoModel) name_after_weights(spec, task);
  const std::string& name = spec.model().name();
  const bool chooses_own_batch = name == kMaskModel || name == kBoxModel;
  if (!spec.has_batch() && !chooses_own_batch) spec.set_batch(choose_batch(spec, data, task, cores));
  const bool has_photo_model =
      name == kBoxModel ? !spec.model().has_backbone() || spec.model().backbone() == kPhotoModel : name == kPhotoModel;
  const bool wants_weights =
      data.format->decodes() && has_photo_model && !chosen.model().has_weights() && !chosen.has_resume_from();
  v1::Plan plan = wants_weights ? plan_with_pretrained_weights(spec, task, cores) : plan_of(spec, task, cores);
  for (const std::string& warning : data.warnings) plan.add_warnings(valid_utf8(warning));
  // Which columns are learned is the first thing to check in a table's job.
  if (const auto& columns = plan.spec().data().target_columns(); !columns.empty()) {
    *plan.mutable_draft()->mutable_data()->mutable_target_columns() = columns;
    plan.mutable_draft()->set_task(plan.spec().task());
  }
  // Without a daemon, a job may read only in and below the folders that its file names.
  const fs::path root = plan.spec().data().root();
  if (root.lexically_relative(data.sets.train.parent_path()).native().starts_with("..")) {
    plan.mutable_draft()->mutable_data()->set_root(root);
  }
  return plan;
}

}  // namespace traind
