#pragma once

#include "worker/inference/ensemble.h"
#include "worker/inference/saved_model.h"

namespace traind {

// `predict`, for a model that labels each pixel or voxel.
void predict_masks(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter);

}  // namespace traind
