#include "engine/data/volumes/dataset_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/dataset.h"
#include "engine/data/label_values.h"

namespace traind {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxBytes = 4 << 20;

// 1, 1.0 or "1".
std::optional<int64_t> number_in(const Json& value) {
  if (value.is_string()) return parse_count(value.get_ref<const std::string&>());
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number < 0 || number > INT32_MAX || number != std::floor(number)) return std::nullopt;
  return static_cast<int64_t>(number);
}

struct Named {
  std::optional<int64_t> number;
  std::string name;
};

// The Decathlon writes {"1": "liver"}, and nnU-Net {"liver": 1}. A list of names counts from 0.
std::vector<Named> numbered_names(const Json& pairs) {
  bool keys_are_numbers = true;
  for (const auto& [key, value] : pairs.items()) keys_are_numbers = keys_are_numbers && parse_count(key);
  std::vector<Named> all;
  for (const auto& [key, value] : pairs.items()) {
    if (value.is_string() && parse_count(key) && (keys_are_numbers || !number_in(value))) {
      all.push_back({parse_count(key), value.get<std::string>()});
    } else {
      all.push_back({number_in(value.is_array() && value.size() == 1 ? value[0] : value), key});
    }
  }
  return all;
}

std::string regions_refusal(const Json& labels, const std::string& file) {
  std::string region;
  for (const auto& [key, value] : labels.items()) {
    if (region.empty() && value.is_array() && value.size() > 1) region = key;
  }
  if (region.empty()) return "";
  return fmt::format(
      "{} has nnU-Net's regions, such as {:?}, which may overlap, and traind gives each voxel one class; name classes "
      R"(that share no value in data.labels, as in {{"background": 0, "oedema": 1, "core": [2, 3]}})",
      file, region);
}

std::map<int32_t, std::string> classes_in(const Json& labels, const std::string& file) {
  std::map<int32_t, std::string> classes;
  for (const auto& [number, name] : numbered_names(labels)) {
    if (!number || *number > kMaxLabelValue) {
      refuse(R"({} has the label {:?}; each must pair a number from 0 to {} with a name, as in "1": "liver")", file,
             name, kMaxLabelValue);
    }
    classes[static_cast<int32_t>(*number)] = name;
  }
  if (classes.empty()) return {};
  classes.emplace(0, "background");
  if (classes.size() < 2) refuse("{} names no class but the background", file);
  if (classes.size() > kMaxVoxelClasses) {
    refuse("{} names {} classes, and the limit is {}", file, classes.size(), kMaxVoxelClasses);
  }
  return classes;
}

std::vector<std::string> channels_in(const Json& channels) {
  if (channels.is_string()) return {channels.get<std::string>()};
  std::vector<Named> named = numbered_names(channels);
  std::ranges::stable_sort(named, {}, &Named::number);
  std::vector<std::string> names;
  names.reserve(named.size());
  for (Named& channel : named) names.push_back(std::move(channel.name));
  return names;
}

}  // namespace

DatasetJson read_dataset_json(const File& file) {
  const std::string name = file.path().string();
  if (file.size() > kMaxBytes) {
    refuse("{} has {}, and the limit is {}", name, format_bytes(file.size()), format_bytes(kMaxBytes));
  }
  Json json;
  try {
    json = Json::parse(file.read_all());
  } catch (const Json::exception& error) {
    refuse("{} is not valid JSON: {}", name, error.what());
  }
  DatasetJson description;
  if (const auto labels = json.find("labels"); labels != json.end()) {
    description.regions_refusal = regions_refusal(*labels, name);
    if (description.regions_refusal.empty()) description.classes = classes_in(*labels, name);
  }
  for (const char* key : {"modality", "channel_names"}) {
    if (const auto channels = json.find(key); channels != json.end())
      description.channel_names = channels_in(*channels);
  }
  if (const auto ending = json.find("file_ending"); ending != json.end() && ending->is_string()) {
    description.file_ending = ending->get<std::string>();
  }
  return description;
}

}  // namespace traind
