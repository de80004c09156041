#pragma once

// From a phase's `data` to the batches that its programs get.

#include "engine/data/format.h"
#include "engine/data/loader.h"
#include "engine/tasks/task.h"
#include "traind/v1/job_spec.pb.h"

namespace traind {

// A set of samples, and how to make batches of it.
struct Feed {
  Subset samples;
  LoaderOptions options;
  // Set for volumes that are validated whole, through windows of the transform's shape. They take no loader.
  std::optional<Windows> windows;

  LoaderOptions options_of(int rank, std::pmr::memory_resource* memory) const {
    LoaderOptions own = options;
    own.rank = rank;
    own.memory = memory;
    return own;
  }
  int64_t batches_per_epoch() const { return Loader::batches_per_epoch(samples, options); }
  // The samples of the one batch, on any rank, that is not full. 0 if there is none.
  int64_t short_batch() const { return samples.size() % options.batch; }
  // The most that reading it holds, the set itself aside.
  int64_t bytes() const {
    return windows ? volume_validation_bytes(samples, *windows) : Loader::bytes(samples, options);
  }
};

// A resolved job's settings in one of its phases. A job without phases has one.
struct PhaseSettings {
  // `index` counts from 0. The phase's shape must have been resolved.
  PhaseSettings(const v1::JobSpec& job, const Model& model, int index);

  const v1::JobSpec& job;
  const Model& model;
  const TaskDef& task;
  const FormatDef& format;
  v1::DataSpec data;
  int ranks;
  int64_t epochs;
  // Over all ranks.
  int64_t batch;
  // The samples that pass through a rank's model at a time.
  int64_t micro_batch;
  // Empty if the samples have no image.
  Shape extents;
  // Those of a training sample, which may be a crop.
  Shape training_extents;
  // The samples that are validated or predicted at a time. They have no more pixels than a micro-batch, if one has.
  int64_t inference_batch;
};

// What is done to a sample that is not trained on.
Transform plain_transform(const PhaseSettings& phase);
Windows sliding_windows(const PhaseSettings& phase);

// Both refuse a set that does not fit the job's model and loss. `name` is for that message.
Feed training_feed(const PhaseSettings& phase, const Subset& samples, const std::string& name, int cores);
Feed validation_feed(const PhaseSettings& phase, const Subset& samples, const std::string& name, int cores);

}  // namespace traind
