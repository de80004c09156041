#include "worker/config/mask_defaults.h"

#include <algorithm>
#include <functional>

#include "worker/config/data_defaults.h"
#include "worker/config/label_fields.h"
#include "worker/config/task_defaults.h"

namespace traind {
namespace {

void check_label_values(const v1::DataSpec& data) {
  const auto& values = data.label_values();
  if (values.empty()) return;
  if (values.size() < 2 || values.size() > kMaxVoxelClasses || values[0] != 0 || *values.rbegin() > kMaxLabelValue ||
      std::adjacent_find(values.begin(), values.end(), std::greater_equal()) != values.end()) {
    refuse("data.label_values must be from 2 to {} numbers that rise from 0 to {} at most, such as [0, 1, 4]",
           kMaxVoxelClasses, kMaxLabelValue);
  }
}

void require_numbers(const std::vector<Label>& labels, std::string_view field) {
  const auto other = std::ranges::find_if_not(labels, is_number_label);
  if (other != labels.end()) refuse("{} has {:?}, and a volume's labels are numbers", field, label_text(*other));
}

}  // namespace

void resolve_label_values(v1::DataSpec& data, const std::string& prefix, const FormatDef& format, Warnings& warnings) {
  if (data.labels().has_null_value()) data.clear_labels();
  if (data.ignore_label().has_null_value()) data.clear_ignore_label();
  for (const char* name : {"label_values", "labels", "ignore_label"}) {
    if (prefix != "data.") drop_field(data, prefix, name, false, "every phase has the job's classes", warnings);
  }
  check_label_values(data);
  if (data.has_labels() && !data.label_values().empty()) {
    refuse("data.labels and data.label_values both give the classes; keep only one");
  }
  const LabelMap map = label_map_of(data);
  for (const Label label : map.ignored) {
    if (std::ranges::count(data.label_values(), label) == 0) continue;
    refuse("{} is listed in both data.ignore_label and data.label_values", label);
  }
  if (format.has_image_cases()) return;
  require_numbers(map.ignored, "data.ignore_label");
  for (const LabelMap::Class& one : map.classes) require_numbers(one.labels, "data.labels");
}

void inherit_label_values(v1::JobSpec& job, const Model& model, const WeightsFile& weights) {
  const FormatDef& format = format_of(job);
  const internal::Preprocessing& trained = weights.preprocessing;
  const bool is_for_masks = trained.has_labels() && !trained.input_size().empty();
  if (format.has_image_cases() && is_for_masks && !job.model().has_in_channels()) {
    job.mutable_model()->set_in_channels(trained.input_size(0));
  }
  v1::DataSpec& data = *job.mutable_data();
  const bool keeps_head = job.has_resume_from() || (job.has_max_steps() && job.max_steps() == 0);
  if (requested_target(job, model) != fields::kMask || !keeps_head || !format.reads_files() ||
      !data.label_values().empty() || data.has_labels()) {
    return;
  }
  const int64_t outputs = weights.outputs(model.head).value_or(0);
  if (given_outputs(job, model) == 0 && outputs >= 2 && outputs <= kMaxVoxelClasses) {
    job.mutable_model()->set_num_classes(outputs);
  }
  const LabelMap map = label_map_of(trained);
  if (std::ssize(map.classes) != given_outputs(job, model)) return;
  if (format.has_image_cases() || (format.resamples() && trained.has_labels())) {
    set_labels(map, data);
  } else {
    *data.mutable_label_values() = trained.label_values();
  }
  if (format.resamples() && !data.has_ignore_label()) set_ignore_label(map, data);
  Warnings none;
  resolve_label_values(data, "data.", format, none);
}

void record_label_values(v1::JobSpec& job, const DatasetInfo& train) {
  v1::DataSpec& data = *job.mutable_data();
  const int classes = job.model().num_classes();
  set_ignore_label(train.labels, data);
  if (!train.label_values.empty()) {
    if (std::ssize(train.label_values) < classes) {
      refuse("data.label_values has {} values, and needs one for each of the model's {} classes",
             train.label_values.size(), classes);
    }
    data.mutable_label_values()->Assign(train.label_values.begin(), train.label_values.end());
  } else if (!train.labels.classes.empty()) {
    if (std::ssize(train.labels.classes) < classes) {
      refuse("the model has {} classes, and data.labels needs an entry for each; the masks give {}", classes,
             train.labels.line());
    }
    set_labels(train.labels, data);
  }
}

int64_t given_outputs(const v1::JobSpec& job, const Model& model) {
  return model.fixed.classes > 0 ? model.fixed.classes : job.model().num_classes();
}

}  // namespace traind
