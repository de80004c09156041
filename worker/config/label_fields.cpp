#include "worker/config/label_fields.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "engine/data/cells.h"
#include "engine/data/dataset.h"

namespace traind {
namespace {

using Json = google::protobuf::Value;

constexpr size_t kMostLabels = 4096;

bool is_given(const Json& field) { return field.kind_case() != Json::KIND_NOT_SET && !field.has_null_value(); }

Label read_label(const Json& one, const std::string& path) {
  if (const double number = one.number_value();
      one.has_number_value() && number >= 0 && number <= kMaxLabelValue && number == std::floor(number)) {
    return static_cast<Label>(number);
  }
  if (const std::optional<Label> label = parse_label(one.string_value())) return *label;
  refuse(R"({} must be a whole number from 0 to {}, a colour such as "#ff0000", or a list of those)", path,
         kMaxLabelValue);
}

// `owners` has the field of each label that has been read.
std::vector<Label> read_labels(const Json& field, const std::string& path, std::map<Label, std::string>& owners) {
  std::vector<Label> labels;
  for (const Json& one : field.list_value().values()) labels.push_back(read_label(one, path));
  if (labels.empty()) labels.push_back(read_label(field, path));
  for (const Label label : labels) {
    const auto [owner, is_new] = owners.emplace(plain_label(label), path);
    if (is_new) continue;
    refuse("{} is listed {}{}", label_text(plain_label(label)),
           owner->second == path ? "twice in " + path : fmt::format("in both {} and {}", owner->second, path),
           labels.size() == 3 ? R"(; a colour is written as "#rrggbb")" : "");
  }
  if (owners.size() > kMostLabels) refuse("data.labels lists over {} values, which is the limit", kMostLabels);
  return labels;
}

// For a DataSpec or a checkpoint's Preprocessing.
template <typename Keys>
LabelMap map_from(const Keys& keys) {
  LabelMap map;
  std::map<Label, std::string> owners;
  if (is_given(keys.ignore_label())) map.ignored = read_labels(keys.ignore_label(), "data.ignore_label", owners);
  if (!is_given(keys.labels())) return map;
  std::map<std::string, const Json*> by_name;
  for (const auto& entry : keys.labels().struct_value().fields()) by_name.emplace(entry.first, &entry.second);
  if (by_name.empty()) {
    refuse(R"(data.labels must map each class's name to its values, as in {{"background": 0, "cell": [254, 255]}})");
  }
  if (const int64_t most = kMaxVoxelClasses - (map.ignored.empty() ? 0 : 1); std::ssize(by_name) > most) {
    refuse("data.labels has {} classes, and the limit is {}", by_name.size(), most);
  }
  for (const auto& [name, field] : by_name) {
    if (stripped(name).empty()) refuse("data.labels has a class without a name");
    map.classes.push_back({name, read_labels(*field, fmt::format("data.labels[{:?}]", name), owners)});
  }
  map.sort();
  return map;
}

Json json_of(std::span<const Label> labels) {
  Json json;
  for (const Label label : labels) {
    Json& one = labels.size() == 1 ? json : *json.mutable_list_value()->add_values();
    label <= kMaxLabelValue ? one.set_number_value(label) : one.set_string_value(label_text(label));
  }
  return json;
}

}  // namespace

LabelMap label_map_of(const v1::DataSpec& data) { return map_from(data); }

LabelMap label_map_of(const internal::Preprocessing& trained) {
  LabelMap map = map_from(trained);
  if (map.classes.empty()) {
    map.classes = LabelMap::of({trained.label_values().begin(), trained.label_values().end()}).classes;
  }
  return map;
}

void set_labels(const LabelMap& map, v1::DataSpec& data) {
  data.clear_labels();
  auto& fields = *data.mutable_labels()->mutable_struct_value()->mutable_fields();
  for (const auto& [name, labels] : map.classes) fields[name] = json_of(labels);
}

void set_ignore_label(const LabelMap& map, v1::DataSpec& data) {
  if (!map.ignored.empty()) *data.mutable_ignore_label() = json_of(map.ignored);
}

void record_labels(const v1::DataSpec& data, internal::Preprocessing& preprocessing) {
  preprocessing.clear_labels();
  preprocessing.clear_ignore_label();
  if (data.has_labels()) *preprocessing.mutable_labels() = data.labels();
  if (data.has_ignore_label()) *preprocessing.mutable_ignore_label() = data.ignore_label();
}

}  // namespace traind
