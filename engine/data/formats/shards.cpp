// Photos and their classes in WebDataset tar files or TFRecord files.

#include "engine/data/recognition.h"
#include "engine/data/shards/shard_list.h"
#include "engine/data/shards/shard_pattern.h"
#include "engine/data/shards/shard_set.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

bool recognises(const Source& source, const fs::path& path) {
  if (is_pattern(source, path)) return true;
  return source.is_folder(path) ? holds_shards(source, path) : is_shard_name(path.filename().native());
}

std::optional<Survey> survey(const Source& source, const fs::path& folder) {
  if (!recognises(source, folder)) return std::nullopt;
  return Survey{folder, find_validation_shards(source, folder)};
}

}  // namespace

const FormatDef& shards_format() {
  static const FormatDef format{
      .name = "shards",
      .layout = "a folder, a glob or a range of WebDataset tar files or TFRecord files",
      .preparation = Preparation::kDecode,
      .targets = {fields::kLabel},
      .spatial_axes = 2,
      .keys = {"image_column", "target_columns", "first_label"},
      .validation_fraction = 0.1,
      .feeds_by_name = true,
      .takes_patterns = true,
      .recognises = recognises,
      .survey = survey,
      .own_validation = find_validation_shards,
      .scan = scan_shards,
  };
  return format;
}

}  // namespace traind
