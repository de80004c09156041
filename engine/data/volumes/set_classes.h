#pragma once

// Settling a set's classes from the job, the set's dataset.json and the labels themselves.

#include <span>
#include <string>
#include <vector>

#include "engine/data/volumes/stored_case.h"

namespace traind {

struct SetClasses {
  LabelMap labels;
  // As DatasetInfo's label_values and classes.
  LabelValues values;
  std::vector<std::string> names;
  bool has_foreground = true;
  std::vector<std::string> warnings;
  // What finding them took for a while, beside reading a file.
  int64_t bytes = 0;
};

// Reads the labels, unless they are many and dataset.json names the classes. Cases may turn out damaged.
SetClasses classes_of_volumes(std::span<StoredCase> cases, const StoredCase::Context& context,
                              const DatasetJson& description);

// The job's `labels` or `label_values`, if it has either. Without an ignore_label, nnU-Net's "ignore" is ignored.
LabelMap given_labels(const VolumeOptions& options, const DatasetJson& description);
// The classes that dataset.json names.
LabelMap named_labels(const DatasetJson& description, const std::vector<Label>& ignored);
// As choose_label_values, for values that need not start at 0. It gives none of those that are ignored.
LabelValues choose_values(const LabelValues& found, const std::vector<Label>& ignored, int64_t classes,
                          const std::string& set);
// Two sets that number their classes differently would score one organ against another.
void require_same_names(const StoredCase::Context& context, const DatasetJson& description);
[[noreturn]] void refuse_without_foreground(const std::string& folder, size_t masks);

}  // namespace traind
