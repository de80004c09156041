#pragma once

#include "engine/training/steps.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/feeds.h"
#include "worker/device/machine.h"
#include "worker/device/query_device.h"

namespace traind {

// The checkpoint that a query runs. It must outlive the executors that are made through it.
class SavedModel {
 public:
  // A graph that only reads the state, and the host memory that feeding it takes.
  struct Work {
    Graph graph;
    int64_t data_bytes = 0;
    // If the graph applies the targets' scale itself, that is taken back out of the model file's head.
    TargetScale applied_scale;
    // A second graph, for a last batch that is short.
    std::optional<Graph> short_graph;
    // Whether a smaller batch could change the answer.
    bool keeps_batch = false;
  };
  using Describe = std::function<Work(StateTable&)>;
  using Bind = std::function<void(const ProgramPlan&, State&, Arena&)>;

  SavedModel(const internal::Query& query, int cores, Reporter& reporter);

  const internal::Manifest& manifest() const { return manifest_; }
  const std::vector<std::string>& output_names() const { return weights_->classes; }
  // Whether the manifest says how a photo or a NIfTI file becomes the model's input. Training on arrays does not.
  bool knows_preprocessing() const;
  // Those of the phase that made the checkpoint.
  const PhaseSettings& phase() const { return phase_; }
  // The same, with the keys of `data` that turn a photo into the model's input, if it knows them. Those that the
  // checkpoint lacks get the usual values.
  PhaseSettings photo_phase() const;

  // The memory that a query should fit into: the device's free memory, or the job's budget if that is less.
  int64_t room() const { return room_; }

  // Lowers the phase's inference_batch to `most_samples`, and further until what `describe` then gives fits the
  // device's free memory and the job's budget, unless the model's batch is fixed. Then has that reserved, loads the
  // weights and calls `bind`.
  void load(int64_t most_samples, const Describe& describe, const Bind& bind);
  // That of the work's short graph, during `bind`.
  const std::optional<ProgramPlan>& short_program() const { return short_program_; }

 private:
  v1::JobSpec spec_;
  const std::shared_ptr<const Model> model_;
  const internal::Manifest manifest_;
  const std::shared_ptr<const WeightsFile> weights_;
  const Machine machine_;
  const int64_t room_;
  PhaseSettings phase_;
  std::optional<ProgramPlan> short_program_;
  QueryDevice device_;
};

}  // namespace traind
