#pragma once

#include <filesystem>
#include <optional>

#include "engine/backends/gpu/device.h"
#include "engine/data/loader.h"
#include "engine/data/roots.h"
#include "engine/training/steps.h"
#include "worker/skipped_files.h"
#include "worker/spec/fields.h"

namespace traind {

// A set of samples, and how to make batches of it.
struct Feed {
  Subset samples;
  LoaderOptions options;

  int64_t batches_per_epoch() const { return Loader::batches_per_epoch(samples, options); }
};

struct Phase {
  Feed train;
  std::optional<Feed> validation;
  Task task;
  Schedule schedule;
  // The steps of the phases before it. Their epochs are in `train.options`.
  int64_t first_step = 0;
  int64_t epochs = 0;

  int64_t steps() const { return epochs * train.batches_per_epoch(); }
  int64_t end_step() const { return first_step + steps(); }
};

// A job in the engine's terms.
struct Recipe {
  // With every default filled in and every path absolute. Resolving it again changes nothing.
  v1::JobSpec spec;
  Warnings warnings;
  std::vector<Phase> phases;
  OptimizerOptions optimizer;
  // Empty for float targets.
  std::vector<std::string> classes;
  // With max_steps applied.
  int64_t total_steps = 0;
  // What the scans found unreadable.
  SkippedFiles skipped;
  // What the data sets of all phases hold.
  int64_t dataset_bytes = 0;
};

// Checks the spec, scans its data and fills in its defaults. Refuses a job that cannot be trained as it is written.
// Relative paths start at `base`. `cores` bounds the loaders' threads. Without `gpu`, it is for a CPU.
Recipe resolve(v1::JobSpec spec, const std::filesystem::path& base, const DataRoots& roots, int cores,
               const std::optional<gpu::DeviceInfo>& gpu = std::nullopt);

}  // namespace traind
