#pragma once

#include "engine/models/model.h"
#include "engine/runtime/backend.h"

namespace traind::selftest {

struct TrainingRun {
  std::vector<float> losses;  // By step.
  uint64_t state_hash = 0;    // A hash of all state after the last step.

  bool operator==(const TrainingRun&) const = default;
};

// Trains a few steps on one small seeded batch, from seeded weights. The program is that of one rank out of `ranks`.
TrainingRun train_briefly(const Model& model, Backend& backend, const PlanOptions& options, int ranks = 1);

// The largest difference between two runs' losses, as a share of how far the trusted loss fell: a run that learns
// nothing is 1 away. Throws if the trusted loss did not fall.
double distance(const TrainingRun& run, const TrainingRun& trusted);

}  // namespace traind::selftest
