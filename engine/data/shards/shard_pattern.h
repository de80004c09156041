#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/source.h"

namespace traind {

// Whether a file of this name is meant to be a shard, even one of a kind that is not read.
bool is_shard_name(std::string_view name);

// The files that a folder, a pattern or one file's path stands for.
class ShardPattern {
 public:
  // Refuses a pattern that matches nothing, and a range or a list of which a part matches nothing.
  ShardPattern(const Source& source, const std::filesystem::path& path);

  // The deepest that all the files lie in or below, whatever the pattern matches.
  const std::filesystem::path& folder() const { return folder_; }
  // From the folder, and sorted. Of what a wildcard matches, only the shards count, if any are named as such.
  const std::vector<std::string>& names() const { return names_; }
  // As it was written. For a folder it is "*" or "*/*".
  const std::string& text() const { return text_; }
  // Whether a file of this name would be among them if it were there.
  bool would_match(const std::string& name) const;

 private:
  std::filesystem::path folder_;
  std::string text_;
  // Those that have wildcards, once the braces are expanded.
  std::vector<std::string> globs_;
  std::vector<std::string> names_;
};

// Whether the folder is a set of shards. They may also lie in its only entry, if that is a version of TFDS such as
// "1.0.0", or in a folder "train" and those beside it.
bool holds_shards(const Source& source, const std::filesystem::path& folder);

}  // namespace traind
