#include "worker/config/mask_defaults.h"
#include "worker/config/data_defaults.h"
#include "worker/config/task_defaults.h"

#include <algorithm>
#include <functional>

namespace traind {

void resolve_label_values(v1::DataSpec& data, const std::string& prefix, Warnings& warnings) {
  if (prefix != "data.") drop_field(data, prefix, "label_values", false, "every phase has the job's classes", warnings);
  const auto& values = data.label_values();
  if (values.empty()) return;
  if (values.size() < 2 || values.size() > kMaxVoxelClasses || values[0] != 0 || *values.rbegin() > kMaxLabelValue ||
      std::adjacent_find(values.begin(), values.end(), std::greater_equal()) != values.end()) {
    refuse("{}label_values must be from 2 to {} numbers that rise from 0 to {} at most, such as [0, 1, 4]", prefix,
           kMaxVoxelClasses, kMaxLabelValue);
  }
}

void inherit_label_values(v1::JobSpec& job, const Model& model, const WeightsFile& weights) {
  const bool keeps_head = job.has_resume_from() || (job.has_max_steps() && job.max_steps() == 0);
  if (requested_target(job, model) != fields::kMask || !keeps_head || !format_of(job).reads_files() ||
      !job.data().label_values().empty())
    return;
  const int64_t outputs = weights.outputs(model.head).value_or(0);
  if (given_outputs(job, model) == 0 && outputs >= 2 && outputs <= kMaxVoxelClasses) {
    job.mutable_model()->set_num_classes(outputs);
  }
  if (const auto& values = weights.preprocessing.label_values(); values.size() == given_outputs(job, model)) {
    *job.mutable_data()->mutable_label_values() = values;
    Warnings none;
    resolve_label_values(*job.mutable_data(), "data.", none);
  }
}

void record_label_values(v1::JobSpec& job, const DatasetInfo& train) {
  if (train.label_values.empty()) return;
  if (std::ssize(train.label_values) < job.model().num_classes()) {
    refuse("data.label_values has {} values, and needs one for each of the model's {} classes",
           train.label_values.size(), job.model().num_classes());
  }
  job.mutable_data()->mutable_label_values()->Assign(train.label_values.begin(), train.label_values.end());
}

int64_t given_outputs(const v1::JobSpec& job, const Model& model) {
  return model.fixed.classes > 0 ? model.fixed.classes : job.model().num_classes();
}

}  // namespace traind
