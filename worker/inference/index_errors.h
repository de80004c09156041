#pragma once

#include <map>
#include <span>

#include "engine/runtime/executor.h"
#include "engine/training/steps.h"
#include "traind/v1/job.pb.h"

namespace traind {

// Gives an error to the prediction of each sample that has an index out of range.
class IndexErrors {
 public:
  // `program` is that of a prediction graph of `config`.
  IndexErrors(const ProgramPlan& program, StepConfig config);

  // Takes the checks of the executor's last run.
  void read(const Executor& executor);
  // Returns whether the sample at this place of that run has an error. Its `row` of predictions then becomes NaN, so
  // that no later member of an ensemble answers for it.
  bool report(int64_t place, std::span<float> row, v1::Prediction& prediction);
  // For a run whose batch is all of one input: refuses that if any part of it has an error.
  void refuse_any();

 private:
  const std::string& problem_of(float check);

  StepConfig config_;
  // Empty if the graph checks nothing.
  std::vector<float> failed_checks_;
  std::map<int64_t, std::string> problems_;
};

}  // namespace traind
