#pragma once

// The files that describe the shards beside them: TFDS's dataset_info.json and features.json, the _info.json of timm's
// sets, and lists of the classes' names.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/data/source.h"

namespace traind {

struct Description {
  struct Shard {
    std::string split;
    std::optional<int64_t> samples;
    // The field that this split's labels are in, if it is not the usual one.
    std::string label_field;
  };

  // The file that lists the shards. Empty if there is none.
  std::filesystem::path file;
  // By name within the folder.
  std::map<std::string, Shard> shards;
  // The features that TFDS trains on.
  std::string photo_field;
  std::string label_field;
  // How many classes each of TFDS's class labels has. 0 if it does not say.
  std::map<std::string, int64_t> class_counts;
};

// Refuses a file that is not JSON. One that some other program wrote under such a name describes nothing.
Description describe_tar_files(const Source& source, const std::filesystem::path& folder);
Description describe_tfrecord_files(const Source& source, const std::filesystem::path& folder);

struct ClassList {
  std::filesystem::path file;
  // By label, from the first. Empty if there is no list.
  std::vector<std::string> names;
  // The label of the first name, if the file says.
  std::optional<int64_t> first;
};

// Those of a feature of TFDS, with numerals if it only has a count.
ClassList read_tfds_classes(const Source& source, const std::filesystem::path& folder, const std::string& feature,
                            int64_t count);
// Those in classnames.txt or classes.txt, or in TF-Slim's labels.txt.
ClassList read_class_list(const Source& source, const std::filesystem::path& folder);

}  // namespace traind
