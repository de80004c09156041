#pragma once

// The defaults for a job that starts from trained weights.

#include "engine/models/model.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/recipe.h"

namespace traind {

// Whether over a third of them look as training leaves them.
bool looks_pretrained(const std::vector<WeightSummary>& weights);

// Whether the job starts from trained weights: a file's, or its graph's own.
inline bool fine_tunes(const v1::ModelSpec& model) { return model.has_weights() || model.pretrained(); }

// The rate that spares a pretrained graph's weights, which is at most `usual`, the optimiser's rate for fresh ones.
// `file`, if it is set, replaces the graph's own weights.
double fine_tuning_lr(const v1::JobSpec& spec, const Model& model, const WeightsFile* file, double usual);

// AdamW's rate for a built-in ViT or ConvNeXt that starts from weights, as the model or as its backbone.
std::optional<double> layer_normed_lr(const v1::ModelSpec& spec, const Model& model);

// Whether the head of the recipe's weights was made for another kind of answer than the task's, so that it is of no use
// even if it has as many outputs. `names` are those of the job's outputs.
bool has_head_of_other_task(const Recipe& recipe, const TaskDef& task, const std::vector<std::string>& names);

// Whether every output of the job gets its row from the head of the recipe's weights.
bool keeps_whole_head(const Recipe& recipe, const TaskDef& task, const std::vector<std::string>& names);

struct Normalisation {
  std::vector<double> mean;
  std::vector<double> std;
};

// For photos, where no weights file records one: that of the model's own pretrained weights, or else ImageNet's.
Normalisation usual_normalisation(const v1::ModelSpec& spec, const Model& model);

}  // namespace traind
