#pragma once

// From the labels that shards hold to a job's classes.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/format.h"
#include "engine/data/shards/description.h"
#include "engine/data/shards/shard_index.h"

namespace traind {

inline constexpr std::string_view kWebDatasetLabel = "cls";
// The ImageNet tools count it from 1, and TF-Slim's from 0.
inline constexpr std::string_view kImagenetLabel = "image/class/label";

struct FoundLabel {
  StoredLabel stored;
  // The first sample that has it.
  std::string place;
  int64_t samples = 0;
};

struct LabelFacts {
  std::string field;
  ClassList list;
  // Whether -1 is known to stand for "no label".
  bool marks_unlabelled = false;
};

struct ShardClasses {
  // Numerals, where the classes have no other names.
  std::vector<std::string> names;
  // For each label that was found: its class, or -1 if its samples are left out.
  std::vector<int32_t> of_label;
  std::vector<std::string> warnings;
};

// A set that is given classes is matched with them: by name where both sides have names, and else by number. Refuses
// labels that could be numbered in two ways.
ShardClasses settle_classes(std::span<const FoundLabel> labels, const LabelFacts& facts, const ScanRequest& request);

}  // namespace traind
