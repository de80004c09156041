#pragma once

#include "worker/inference/ensemble.h"
#include "worker/inference/saved_model.h"

namespace traind {

// Predicts with a graph that is fed by name. All samples of a call must have the inputs and the shapes of the first.
void predict_named(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter);

}  // namespace traind
