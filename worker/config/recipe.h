#pragma once

#include <filesystem>
#include <optional>

#include "engine/backends/gpu/device.h"
#include "engine/data/volumes/volume_set.h"
#include "engine/training/steps.h"
#include "worker/artifacts/inventory.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/choices.h"
#include "worker/config/feeds.h"
#include "worker/config/fields.h"
#include "worker/config/locations.h"
#include "worker/config/skipped_files.h"

namespace traind {

struct Phase {
  Feed train;
  std::optional<Feed> validation;
  // Both are for one micro-batch, which is a rank's whole share unless the job accumulates gradients.
  StepConfig train_step;
  StepConfig validation_step;
  Schedule schedule;
  // What a checkpoint records.
  internal::Preprocessing preprocessing;
  // The steps of the phases before it. Their epochs are in `train.options`.
  int64_t first_step = 0;
  // The last epoch may be cut short.
  int64_t epochs = 0;
  int64_t steps = 0;

  // Over all ranks, and each one's part of that.
  int64_t batch() const { return train.options.whole_batch(); }
  int64_t share() const { return train.options.batch; }
  int64_t micro_batch() const { return train_step.batch.batch_size(); }
  int64_t end_step() const { return first_step + steps; }
};

// A job in the engine's terms.
struct Recipe {
  // With every default filled in and every path absolute. Resolving it again changes nothing.
  v1::JobSpec spec;
  Warnings warnings;
  Choices choices;
  std::shared_ptr<const Model> architecture;
  std::vector<Phase> phases;
  OptimizerOptions optimizer;
  // Those of the job's own checkpoint, else of resume_from, else model.weights. Null if there are none.
  std::shared_ptr<const WeightsFile> weights;
  // The data's labels, and the model's outputs, which may be more or others. Both are empty for unnamed values.
  std::vector<std::string> classes;
  std::vector<std::string> output_names;
  // With max_steps applied.
  int64_t total_steps = 0;
  // What the scans found unreadable.
  SkippedFiles skipped;
  // Those of all phases, unless they are generated.
  std::vector<UsedSet> sets;
  // What the data sets hold, and what splitting them took for a while beside that.
  int64_t dataset_bytes = 0;
  int64_t scan_bytes = 0;
  // Each must be prepared before it is read.
  std::vector<std::shared_ptr<const VolumeSet>> volumes;

  const Model& model() const { return *architecture; }
  const TaskDef& task() const { return *phases.front().train_step.task; }
  // From epochs done to steps done, rounded down, and back.
  int64_t steps_in(double epochs) const;
  double epochs_in(int64_t steps) const;
};

// What a model that configures itself may use of each device.
struct Resources {
  int64_t bytes = 0;
  // Where that number comes from, for messages.
  std::string memory_source;
  double flops_per_second = 0;
  // What a recipe takes of those bytes: with its fastest programs, or with its smallest if it `recomputes`.
  std::function<int64_t(const Recipe& recipe, bool recomputes)> peak_bytes;
};

// Checks the spec, scans its data and fills in its defaults. Refuses a job that cannot be trained as it is written.
// `cores` bounds the loaders' threads. Without `gpu`, it is for a CPU. A submission has `resources`.
Recipe resolve(v1::JobSpec spec, const Locations& locations, int cores,
               const std::optional<gpu::DeviceInfo>& gpu = std::nullopt,
               const std::optional<Resources>& resources = std::nullopt);

}  // namespace traind
