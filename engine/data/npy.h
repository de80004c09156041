#pragma once

#include <filesystem>
#include <memory>

#include "engine/data/dataset.h"
#include "engine/data/label_values.h"
#include "engine/data/roots.h"

namespace traind {

// What a job says of arrays that could be read in more than one way.
struct NpyOptions {
  enum class Meaning { kUnknown, kClasses, kTargets };

  // Samples of fewer than two spatial axes are then images of one row.
  bool allows_rows = false;
  // That of y.npy.
  Meaning meaning = Meaning::kUnknown;
  // The model's, or 0 where the data decides them.
  int64_t channels = 0;
  int64_t outputs = 0;
  // For masks. Without any, the set chooses them.
  LabelValues label_values;
};

// A folder with x.npy and y.npy, read as samples are needed. Gives f32 of the stored shape, with 2 or 3 spatial axes.
// Refuses arrays that could mean two things, unless `options` tells which.
std::shared_ptr<const Dataset> open_npy(const DataRoots& roots, const std::filesystem::path& folder,
                                        const NpyOptions& options = {});

}  // namespace traind
