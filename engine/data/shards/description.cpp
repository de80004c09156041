#include "engine/data/shards/description.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/limits.h"
#include "base/path_pattern.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/cells.h"
#include "engine/data/text_file.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kMaxFileBytes = 32 << 20;
constexpr int kMaxFeatureDepth = 8;
constexpr size_t kMaxNameBytes = 256;

// A job that names one file may not be allowed to read those beside it.
std::optional<std::string> read_if_there(const Source& source, const fs::path& path) {
  std::optional<File> file;
  try {
    if (!source.is_folder(path)) file = source.open(path);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound && error.code() != ErrorCode::kPermissionDenied) throw;
  }
  return file ? std::optional(read_text(*file, kMaxFileBytes)) : std::nullopt;
}

// Null if there is no such file.
json read_json(const Source& source, const fs::path& path) {
  const std::optional<std::string> text = read_if_there(source, path);
  try {
    return text ? json::parse(*text) : json();
  } catch (const json::exception& error) {
    refuse("{} is not JSON: {}", path.string(), valid_utf8(error.what()).substr(0, 200));
  }
}

const json& null() {
  static const json value;
  return value;
}

// These give null, or nothing, for a value of any other shape.
const json& at(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? null() : *found;
}

const json& at(const json& list, size_t index) { return list.is_array() && index < list.size() ? list[index] : null(); }

std::string name_in(const json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().substr(0, kMaxNameBytes) : "";
}

// Protobuf's JSON has long numbers as texts.
std::optional<int64_t> count_in(const json& value) {
  return parse_count(value.is_number_unsigned() ? value.dump() : name_in(value));
}

// TFDS has written features.json in two forms. It joins the names of nested features with slashes.
void add_class_counts(const json& feature, const std::string& name, int depth, Description& description) {
  if (const json& label = at(feature, "classLabel"); !label.is_null()) {
    description.class_counts[name] = count_in(at(label, "numClasses")).value_or(0);
  } else if (name_in(at(feature, "type")).ends_with(".ClassLabel")) {
    description.class_counts[name] = count_in(at(at(feature, "content"), "num_classes")).value_or(0);
  }
  const json& inner = name_in(at(feature, "type")).ends_with(".FeaturesDict")
                          ? at(feature, "content")
                          : at(at(feature, "featuresDict"), "features");
  if (!inner.is_object() || depth == kMaxFeatureDepth) return;
  for (const auto& [key, value] : inner.items()) {
    add_class_counts(value, (name.empty() ? "" : name + "/") + key.substr(0, kMaxNameBytes), depth + 1, description);
  }
}

void choose_supervised(const json& keys, Description& description) {
  const auto feature = [&](const char* old_name, size_t place) {
    const json& old = at(keys, old_name);
    return name_in(old.is_null() ? at(at(at(at(keys, "tuple"), "items"), place), "featureKey") : old);
  };
  if (const std::string output = feature("output", 1); description.class_counts.contains(output)) {
    description.photo_field = feature("input", 0);
    description.label_field = output;
  } else if (description.class_counts.size() == 1) {
    description.label_field = description.class_counts.begin()->first;
  }
}

// An empty line could be a class without a name, which would move all those after it.
std::vector<std::string> names_in(std::string_view text, const fs::path& file) {
  std::vector<std::string> names;
  int64_t last = 0;
  for_each_line(text, [&](int64_t number, std::string_view line) {
    if (number != last + 1) {
      refuse("{}: line {} is empty, and may or may not stand for a class; remove it, or write a name there",
             file.string(), last + 1);
    }
    if (number > kMaxClasses) refuse("{} has over {} names, which is the limit", file.string(), kMaxClasses);
    last = number;
    names.push_back(escaped_utf8(line));
  });
  return names;
}

// Takes the numbers off lines such as "0:daisy" or "1 albatross", if they count up from 0 or 1, in any order.
void take_numbers(ClassList& list) {
  std::map<int64_t, std::string> by_number;
  for (const std::string_view line : list.names) {
    const size_t end = line.find_first_of(":,; \t");
    const std::optional<int64_t> number = parse_count(line.substr(0, end));
    if (!number || end == std::string_view::npos) return;
    by_number.emplace(*number, stripped(line.substr(end + 1)));
  }
  const int64_t first = by_number.empty() ? -1 : by_number.begin()->first;
  if ((first != 0 && first != 1) || by_number.size() != list.names.size() ||
      by_number.rbegin()->first != first + std::ssize(by_number) - 1) {
    return;
  }
  list.first = first;
  for (auto& [number, name] : by_number) list.names[number - first] = std::move(name);
}

}  // namespace

Description describe_tar_files(const Source& source, const fs::path& folder) {
  Description description;
  for (const char* name : {"_info.json", "info.json"}) {
    const json info = read_json(source, folder / name);
    if (!at(info, "splits").is_object()) continue;
    description.file = folder / name;
    for (const auto& [split, about] : at(info, "splits").items()) {
      const json& files = at(about, "filenames");
      for (size_t index = 0; index < files.size(); ++index) {
        const Description::Shard shard{split.substr(0, kMaxNameBytes), count_in(at(at(about, "shard_lengths"), index)),
                                       name_in(at(about, "alt_label"))};
        // A split with other labels may list the same files as the one whose samples it has.
        const auto [entry, is_new] = description.shards.try_emplace(name_in(at(files, index)), shard);
        if (!is_new && shard.label_field.empty() && !entry->second.label_field.empty()) entry->second = shard;
      }
    }
    description.shards.erase("");
    break;
  }
  return description;
}

Description describe_tfrecord_files(const Source& source, const fs::path& folder) {
  Description description;
  add_class_counts(read_json(source, folder / "features.json"), "", 0, description);
  const json info = read_json(source, folder / "dataset_info.json");
  choose_supervised(at(info, "supervisedKeys"), description);
  if (!at(info, "splits").is_array()) return description;
  description.file = folder / "dataset_info.json";
  for (const json& about : at(info, "splits")) {
    const std::string split = name_in(at(about, "name"));
    const std::string format = name_in(at(info, "fileFormat"));
    const std::string layout = name_in(at(about, "filepathTemplate"));
    if (!(format.empty() || format == "tfrecord") ||
        !(layout.empty() || layout == "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}")) {
      continue;
    }
    const json& lengths = at(about, "shardLengths");
    for (size_t index = 0; index < lengths.size(); ++index) {
      if (std::ssize(description.shards) == kMaxShards) refuse("{} lists too many shards", description.file.string());
      description.shards[fmt::format("{}-{}.tfrecord-{:05}-of-{:05}", name_in(at(info, "name")), split, index,
                                     lengths.size())] = {split, count_in(at(lengths, index))};
    }
  }
  return description;
}

ClassList read_tfds_classes(const Source& source, const fs::path& folder, const std::string& feature, int64_t count) {
  std::string stem = feature;
  std::ranges::replace(stem, '/', '-');
  ClassList list{.file = folder / (stem + ".labels.txt"), .first = 0};
  list.names = names_in(read_if_there(source, list.file).value_or(""), list.file);
  if (count > kMaxClasses) refuse("{:?} has {} classes, and the limit is {}", feature, count, kMaxClasses);
  if (list.names.empty()) {
    list.file = folder / "features.json";
    for (int64_t label = 0; label < count; ++label) list.names.push_back(std::to_string(label));
  } else if (count > 0 && count != std::ssize(list.names)) {
    refuse("{} has {} names, and features.json says that there are {}", list.file.string(), list.names.size(), count);
  }
  return list;
}

ClassList read_class_list(const Source& source, const fs::path& folder) {
  for (const std::string_view name : {"classnames.txt", "classes.txt", "labels.txt"}) {
    const std::string text = read_if_there(source, folder / name).value_or("");
    // Many a labels.txt has a line for each sample. TF-Slim's, which names the classes, starts so.
    if (name == "labels.txt" && !text.starts_with("0:")) continue;
    ClassList list{folder / name, names_in(text, folder / name)};
    take_numbers(list);
    if (!list.names.empty()) return list;
  }
  return {};
}

}  // namespace traind
