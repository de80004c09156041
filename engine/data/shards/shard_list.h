#pragma once

// Which shards a path stands for, once the splits that lie together are told apart.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/data/shards/description.h"
#include "engine/data/source.h"

namespace traind {

struct ShardList {
  struct Shard {
    // From the folder.
    std::string name;
    // What the description says that it has.
    std::optional<int64_t> samples;
  };

  std::filesystem::path folder;
  // Sorted by name. There is one at least.
  std::vector<Shard> shards;
  // That of the first shard's folder, without its list of shards. Its label field is that of this split.
  Description description;
  std::vector<std::string> warnings;
};

// Of several splits it takes the one for training, or if the set `is_only_scored`, the one for validation or else that
// for testing. A pattern that spells out several takes them all. Refuses a series with a missing shard.
ShardList list_shards(const Source& source, const std::filesystem::path& path, bool is_only_scored);

// A pattern for the validation shards, if `path` stands for both those and the ones for training. Otherwise empty.
std::filesystem::path find_validation_shards(const Source& source, const std::filesystem::path& path);

// The names of the classes whose numbers are in `label_field`. Refuses shards in several folders that disagree on them.
ClassList find_class_list(const Source& source, const ShardList& list, const std::string& label_field,
                          bool is_usual_field);

}  // namespace traind
