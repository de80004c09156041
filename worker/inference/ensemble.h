#pragma once

#include <functional>
#include <optional>
#include <span>

#include "engine/tasks/running_mean.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// This worker's place among those whose answers are averaged. A prediction with one job is an ensemble of one.
class Ensemble {
 public:
  // The first worker refuses members whose classes differ, before any has run. `task` must outlive this.
  explicit Ensemble(const internal::PredictTask& task);

  const RunningMean::Weights& weights() const { return weights_; }

  // As fault_in. An input that an earlier member could not read has that fault, and `read` is not run.
  std::optional<v1::Prediction> attempt(std::span<const internal::Input* const> files,
                                        const std::function<void()>& read) const;

 private:
  const internal::PredictTask& task_;
  RunningMean::Weights weights_;
};

}  // namespace traind
