#include "worker/config/table_keys.h"

#include "base/utf8.h"
#include "worker/config/data_defaults.h"

namespace traind {
namespace {

std::map<std::string, std::vector<std::string>> input_columns_of(const v1::DataSpec& data) {
  const google::protobuf::Value& given = data.input_columns();
  bool is_valid = !data.has_input_columns() || given.has_null_value() || given.has_struct_value();
  std::map<std::string, std::vector<std::string>> by_input;
  for (const auto& [input, columns] : given.struct_value().fields()) {
    std::vector<std::string>& names = by_input[input];
    for (const auto& column : columns.list_value().values()) names.push_back(column.string_value());
    if (names.empty()) names.push_back(columns.string_value());
    is_valid = is_valid && std::ranges::count(names, "") == 0;
  }
  if (!is_valid) {
    refuse(
        R"(data.input_columns must map each input to a column's name or to a list of those, as in {{"x": ["a", "b"]}})");
  }
  return by_input;
}

}  // namespace

void resolve_table_keys(v1::DataSpec& data, const std::string& prefix, const Locations& locations, Warnings& warnings) {
  const auto refuse_empty = [&](bool is_set, const std::string& value, const char* key) {
    if (is_set && value.empty()) refuse("{}{} is empty; remove it", prefix, key);
  };
  refuse_empty(data.has_image_column(), data.image_column(), "image_column");
  refuse_empty(data.has_label_separator(), data.label_separator(), "label_separator");
  refuse_empty(data.has_group_column(), data.group_column(), "group_column");
  if (data.has_root()) data.set_root(absolute_path(locations.base, data.root()));
  if (prefix == "data.") {
    input_columns_of(data);  // It refuses a malformed one.
    return;
  }
  for (const char* key :
       {"image_column", "input_columns", "target_columns", "label_separator", "group_column", "first_label"}) {
    drop_field(data, prefix, key, false, "every phase reads the job's columns", warnings);
  }
}

TableKeys table_keys_of(const v1::DataSpec& data) {
  return {.image_column = data.image_column(),
          .target_columns = {data.target_columns().begin(), data.target_columns().end()},
          .input_columns = input_columns_of(data),
          .root = data.root(),
          .label_separator = data.label_separator(),
          .group_column = data.group_column(),
          .follows_split = data.split_by() == "column" || (data.has_split_seed() && !data.has_split_by())};
}

void record_table_keys(v1::DataSpec& data, const DatasetInfo& train, bool is_submission) {
  // What a spec cannot hold is found again by each scan.
  const auto can_be_held = [](const std::string& text) { return !text.empty() && valid_utf8(text) == text; };
  const TableKeys& found = train.table;
  if (!data.has_image_column() && can_be_held(found.image_column)) data.set_image_column(found.image_column);
  if (!data.has_root() && can_be_held(found.root)) data.set_root(found.root);
  if (data.has_split_seed() && !data.has_split_by()) {
    data.set_split_by(train.follows_split ? "set" : (found.follows_split ? "column" : "name"));
  }
  if (is_submission && data.split_by() == "set" && !train.follows_split) {
    refuse(R"(data.split_by is "set", and data.train is no set of boxes that has validation or test photos)");
  }
  if (is_submission && data.split_by() == "column" && !found.follows_split) {
    refuse(R"(data.split_by is "column", and data.train has no column that says train, val or test)");
  }
  for (const auto& [input, names] : found.input_columns) {
    auto& list = *(*data.mutable_input_columns()->mutable_struct_value()->mutable_fields())[input].mutable_list_value();
    list.Clear();
    for (const std::string& name : names) list.add_values()->set_string_value(name);
  }
  if (data.target_columns().empty()) {
    data.mutable_target_columns()->Assign(found.target_columns.begin(), found.target_columns.end());
  }
}

}  // namespace traind
