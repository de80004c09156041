#pragma once

#include <functional>
#include <optional>

#include "engine/runtime/executor.h"
#include "engine/training/steps.h"
#include "traind/v1/job.pb.h"
#include "worker/config/feeds.h"
#include "worker/inference/index_errors.h"

namespace traind {

inline constexpr int64_t kBoxExamples = 6;

// Runs a prediction graph on windows. Calls `on_batch` before each run, and refuses windows with an index out of range.
// The arguments must outlive the result.
PatchModel patch_model(Executor& executor, IndexErrors& errors, const std::function<void()>& on_batch);

// Scores a model on a validation set, with the statistics and the scorer of its task.
class Validator {
 public:
  // Called as the pass gets on, with any files that it could not read.
  using Progress = std::function<void(std::span<const SkippedFile>)>;

  struct Options {
    // Of the model's outputs. One without a name goes by its number. They must outlive the validator.
    std::span<const std::string> names;
    // Only for a group of one.
    bool lists_confusion = false;
    int64_t mistakes = 0;
    // Is shown the cases that are validated through windows. May be null.
    Gallery* gallery = nullptr;
  };

  struct Result {
    v1::Validation validation;
    // For each of its mistakes, the sample's index in the data set.
    std::vector<int64_t> mistaken;
    // For a detector: the boxes of its first kBoxExamples mistakes.
    std::vector<std::shared_ptr<const JudgedBoxes>> boxes;
  };

  // `plan` is that of validation_graph, and `short_plan` that of any short_validation_graph. `feed` must outlive the
  // validator, and be for as many ranks as `group` has.
  Validator(const Feed& feed, StepConfig config, const Options& options, const ProgramPlan& plan,
            const std::optional<ProgramPlan>& short_plan, State& state, Arena& arena, ProcessGroup group = {});

  // One pass, shared by the group. Every rank gets the result for the whole set. Throws if no sample can be read.
  Result run(const Progress& progress);
  // How long this rank's part of a pass takes, judged by running it for about `limit` seconds. It waits for no other
  // rank, and leaves the validator of no further use.
  double estimate_seconds(double limit, const std::function<void()>& on_batch);
  double wait_seconds() const { return loader_ ? loader_->wait_seconds() : 0; }

 private:
  struct Queued {
    Executor* executor;
    Ticket ticket;
    // The samples that the program takes, of which those with an index come first.
    int64_t places;
    std::vector<int64_t> indices;
  };

  Queued queue(const Batch& batch);
  void collect(const Queued& batch, const TakeSample& take);
  void run_batches(const Progress& progress, const TakeSample& take);
  void run_windows(const Progress& progress, const TakeSample& take);

  const Feed& feed_;
  const StepConfig config_;
  const Options options_;
  const ProcessGroup group_;
  std::optional<Loader> loader_;
  Executor executor_;
  std::optional<Executor> short_executor_;
  IndexErrors window_errors_;
  // A batch's outputs, by name.
  std::map<std::string, std::vector<float>> outputs_;
};

}  // namespace traind
