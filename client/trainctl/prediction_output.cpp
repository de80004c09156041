#include "client/trainctl/prediction_output.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>

#include "client/trainctl/views.h"
#include "proto/prediction_json.h"

namespace traind::trainctl {
namespace {

constexpr size_t kMostTableBytes = 256 << 10;

// Such as "logits 0.25 -1.5", or "embedding [384] 0.1 0.2 ..." for one of many numbers.
std::string describe_output(const std::string& name, const v1::Output& output) {
  constexpr int kMostShown = 6;
  const auto& values = output.values();
  if (values.size() <= kMostShown) return fmt::format("{} {:.6g}", name, fmt::join(values, " "));
  return fmt::format("{} [{}] {:.6g} ...", name, fmt::join(output.shape(), "x"),
                     fmt::join(values.begin(), values.begin() + kMostShown / 2, " "));
}

std::vector<std::string> row_of(const v1::Prediction& one, bool is_numbered) {
  const std::string path = is_numbered ? fmt::format("{}[{}]", one.path(), one.index()) : one.path();
  if (!one.outputs().empty()) {
    std::vector row{path};
    for (const auto& [name, output] : outputs_by_name(one)) row.push_back(describe_output(name, *output));
    return row;
  }
  if (!one.overlay().empty()) return {path, one.mask(), one.overlay()};
  if (!one.mask().empty()) return {path, one.mask()};
  if (one.probabilities().empty()) return {path, fmt::format("{:.6g}", fmt::join(one.values(), " "))};
  if (!one.label().empty()) return {path, one.label(), fmt::format("{:.4f}", std::ranges::max(one.probabilities()))};
  return {path, one.labels().empty() ? "(none)" : fmt::format("{}", fmt::join(one.labels(), ", "))};
}

// Such as "12 x RBC, 1 x WBC", with the commonest class first.
std::vector<std::string> row_of_boxes(const v1::Prediction& one) {
  std::map<std::string, int> by_name;
  for (const v1::Box& box : one.boxes()) ++by_name[box.label()];
  std::vector<std::pair<std::string, int>> counts(by_name.begin(), by_name.end());
  std::ranges::stable_sort(counts, std::greater(), &std::pair<std::string, int>::second);
  std::string text;
  for (const auto& [name, count] : counts) text += fmt::format("{}{} x {}", text.empty() ? "" : ", ", count, name);
  std::vector<std::string> row{one.path(), text.empty() ? "(none)" : text};
  if (!one.overlay().empty()) row.push_back(one.overlay());
  return row;
}

std::filesystem::path file_of(const PredictionOutput::Options& options) {
  if (options.folder.empty() || ((options.has_masks || options.has_boxes) && !options.writes_csv)) return {};
  return options.folder / (options.writes_csv ? "predictions.csv" : "predictions.json");
}

}  // namespace

PredictionOutput::PredictionOutput(const v1::PredictResponse& frame, const Options& options)
    : has_boxes_(options.has_boxes),
      prints_json_(options.prints_json),
      prints_table_(!options.prints_json && !(options.writes_csv && options.folder.empty())),
      path_(file_of(options)),
      json_(frame, std::bind_front(&PredictionOutput::write_json, this)) {
  if (!path_.empty()) file_.emplace(path_);
  if (!options.writes_csv) return;
  csv_.emplace(frame, options.label_separator,
               [this](std::string_view text) { file_ ? file_->write(text) : print_result(text); });
}

void PredictionOutput::write_json(std::string_view json) {
  const std::string text = has_boxes_ ? std::string(json) : without_box_fields(json);
  if (prints_json_) print_result(text);
  if (file_ && !csv_) file_->write(text);
}

void PredictionOutput::add(const v1::Prediction& prediction) {
  if (!prediction.mask().empty() && !csv_) file_.reset();  // A job from an old state directory may not have said so.
  if (prints_json_ || (file_ && !csv_)) json_.add("predictions", prediction);
  if (csv_) csv_->add(prediction);
  release_row(/*has_successor=*/prediction.index() > 0);
  if (!prediction.error().empty()) {
    print_note("trainctl: {}: {}", printable(prediction.path()), printable(prediction.error()));
    has_errors_ = true;
  } else if (prints_table_) {
    held_ = prediction;
  }
}

void PredictionOutput::release_row(bool has_successor) {
  if (!held_) return;
  std::vector<std::string> row =
      has_boxes_ ? row_of_boxes(*held_) : row_of(*held_, has_successor || held_->index() > 0);
  if (!file_ && !held_->embedding().empty()) row.push_back(fmt::format("{:.6g}", fmt::join(held_->embedding(), " ")));
  held_.reset();
  for (const std::string& cell : row) table_bytes_ += sizeof(std::string) + cell.size();
  table_.add(std::move(row));
  if (table_bytes_ < kMostTableBytes) return;
  print_result(table_.to_string());
  table_bytes_ = 0;
}

void PredictionOutput::finish() {
  release_row(/*has_successor=*/false);
  print_result(table_.to_string());
  json_.finish();
  if (csv_) csv_->finish();
  if (file_) print_note_text(describe_file(path_, file_->commit()));
}

}  // namespace traind::trainctl
