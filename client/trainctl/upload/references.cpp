#include "client/trainctl/upload/references.h"

#include <fcntl.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/file.h"
#include "base/path_pattern.h"
#include "client/trainctl/upload/names.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// The "location" entries of an ONNX file's external data, which are found without parsing its gigabytes.
std::set<std::string> locations_in(const fs::path& onnx_file) {
  constexpr int64_t kBlockBytes = 1 << 20;
  constexpr int64_t kOverlapBytes = 1 << 15;
  constexpr std::string_view kKey = "\n\x08location\x12";
  const File file = File::open(onnx_file, O_RDONLY);
  std::set<std::string> locations;
  std::string block;
  for (int64_t offset = 0, end = file.size(); offset < end; offset += kBlockBytes) {
    block.resize(std::min(kBlockBytes + kOverlapBytes, end - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(block)));
    for (size_t at = block.find(kKey); at < kBlockBytes; at = block.find(kKey, at)) {
      at += kKey.size();
      if (at + 2 > block.size()) break;
      // The value's length, in one byte or two.
      size_t length = static_cast<uint8_t>(block[at++]);
      if (length >= 0x80) length += (static_cast<uint8_t>(block[at++]) - 1) * size_t{0x80};
      locations.insert(block.substr(at, length));
    }
  }
  return locations;
}

void add_matches(const fs::path& folder, const std::string& glob, std::set<fs::path>& found) {
  const size_t slash = glob.find('/');
  const std::string part = glob.substr(0, slash);
  Folders paths{folder / part};
  if (has_pattern_letters(part)) {
    paths.clear();
    for (const fs::path& path : visible_entries(folder)) {
      if (::fnmatch(part.c_str(), path.filename().c_str(), FNM_NOESCAPE) == 0) paths.push_back(path);
    }
  }
  for (const fs::path& path : paths) {
    if (slash != std::string::npos) {
      add_matches(path, glob.substr(slash + 1), found);
    } else if (is_file(path)) {
      found.insert(path);
    }
  }
}

}  // namespace

void select_external_data(const fs::path& onnx_file, Selection& selection) {
  for (const std::string& location : locations_in(onnx_file)) {
    // ONNX keeps it inside the model's folder, and ".." counts as hidden.
    const fs::path inside = fs::path(location).lexically_normal();
    const bool is_plain = std::ranges::none_of(inside, [](const fs::path& name) { return is_hidden(name.native()); });
    if (is_plain && inside.is_relative()) selection.add_file(onnx_file.parent_path() / inside);
  }
}

int64_t select_shards(const fs::path& pattern, Selection& selection) {
  const fs::path top = literal_part(pattern, [](const std::string& part) { return is_folder(part); });
  if (top == pattern) return 0;
  std::set<fs::path> shards;
  for (const std::string& glob : expand_braces(pattern.lexically_relative(top).native()))
    add_matches(top, glob, shards);
  selection.keep_folder(top);
  std::set<fs::path> folders;
  for (const fs::path& shard : shards) {
    selection.add_file(shard);
    if (folders.insert(shard.parent_path()).second) select_classes_of_shards(shard.parent_path(), selection);
  }
  return std::ssize(shards);
}

void select_classes_of_shards(const fs::path& folder, Selection& selection) {
  constexpr std::string_view kDescriptions =
      "dataset_info.json features.json _info.json info.json classnames.txt classes.txt labels.txt";
  for (const fs::path& path : visible_entries(folder)) {
    if (is_called(path, kDescriptions) || has_ending(path.native(), ".labels.txt")) selection.add_file(path);
  }
  select_classes_above_shards(folder, selection);
}

void select_classes_above_shards(const fs::path& folder, Selection& selection) {
  constexpr std::string_view kSplits =
      "train training trainval val valid validate validation dev eval test testing holdout";
  std::string split = folder.filename();
  for (const std::string_view ending : {"set", "data"}) {
    if (has_ending(split, ending)) split.resize(split.size() - ending.size());
  }
  const auto is_shard = [](const fs::path& path) {
    const std::string name = path.filename();
    return has_ending(name, ".tar .tfrec .record") || name.find(".tfrecord") != std::string::npos ||
           name.find("-of-") != std::string::npos;
  };
  if (!is_called(split, kSplits) || std::ranges::none_of(visible_entries(folder), is_shard)) return;
  for (const char* name : {"classnames.txt", "classes.txt", "labels.txt"}) {
    selection.add_file(folder.parent_path() / name);
  }
}

}  // namespace traind::trainctl
