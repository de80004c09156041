#pragma once

// The defaults for a job that starts from trained weights.

#include "engine/models/model.h"
#include "worker/artifacts/weights_file.h"

namespace traind {

// Whether over a third of them look as training leaves them.
bool looks_pretrained(const std::vector<WeightSummary>& weights);

// Whether the job starts from trained weights: a file's, or its graph's own.
inline bool fine_tunes(const v1::ModelSpec& model) { return model.has_weights() || model.pretrained(); }

// The rate that spares a pretrained graph's weights, which is at most `usual`, the optimiser's rate for fresh ones.
// `file`, if it is set, replaces the graph's own weights.
double fine_tuning_lr(const v1::JobSpec& spec, const Model& model, const WeightsFile* file, double usual);

struct Normalisation {
  std::vector<double> mean;
  std::vector<double> std;
};

// For photos, where no weights file records one: that of the model's own pretrained weights, or else ImageNet's.
Normalisation usual_normalisation(const v1::ModelSpec& spec, const Model& model);

}  // namespace traind
