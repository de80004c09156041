#pragma once

#include <functional>
#include <optional>

#include "engine/runtime/executor.h"
#include "engine/training/steps.h"
#include "traind/v1/job.pb.h"
#include "worker/spec/feeds.h"
#include "worker/team.h"

namespace traind {

// The graph that a Validator of `feed` runs.
Graph validation_graph(const Feed& feed, const Task& task, StateTable& table);

// Runs a prediction graph on windows. Calls `on_batch` before each run. Both arguments must outlive the result.
PatchModel patch_model(Executor& executor, const std::function<void()>& on_batch);

// Scores a model on a validation set.
class Validator {
 public:
  // Called as the pass gets on, with any files that it could not read.
  using Progress = std::function<void(std::span<const SkippedFile>)>;

  // `feed` must outlive it, and be for as many ranks as `team` has.
  Validator(const Feed& feed, const Task& task, const ProgramPlan& plan, State& state, Arena& arena, Team team = {});

  // One pass, shared by the team. Gives the loss, the scores that apply and the count of the whole set. Throws if no
  // sample can be read.
  v1::Validation run(const Progress& progress);
  // Whether a sample of the last pass had a mask that lacks a class.
  bool met_absent_classes() const { return met_absent_classes_; }
  double wait_seconds() const { return loader_ ? loader_->wait_seconds() : 0; }

 private:
  // Over this rank's samples.
  struct Sums {
    double samples = 0;
    double loss = 0;
    double top1 = 0;
    double top5 = 0;
    MeanDice dice;
  };

  Sums run_batches(const Progress& progress);
  Sums run_windows(const Progress& progress);

  const Feed& feed_;
  Loss loss_;
  int64_t outputs_;
  Team team_;
  bool met_absent_classes_ = false;
  std::optional<Loader> loader_;
  Executor executor_;
  // A batch's outputs. Those that the task lacks are empty.
  std::vector<float> losses_;
  std::vector<float> ranks_;
  std::vector<float> dice_;
};

}  // namespace traind
