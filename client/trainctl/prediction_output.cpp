#include "client/trainctl/prediction_output.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "client/trainctl/views.h"

namespace traind::trainctl {
namespace {

constexpr size_t kMostTableBytes = 256 << 10;

std::vector<std::string> row_of(const v1::Prediction& one, bool is_numbered) {
  const std::string path = is_numbered ? fmt::format("{}[{}]", one.path(), one.index()) : one.path();
  if (!one.mask().empty()) return {path, one.mask()};
  if (one.probabilities().empty()) return {path, fmt::format("{:.6g}", fmt::join(one.values(), " "))};
  return {path, one.label(), fmt::format("{:.4f}", std::ranges::max(one.probabilities()))};
}

}  // namespace

PredictionOutput::PredictionOutput(const v1::PredictResponse& frame, bool prints_json,
                                   const std::filesystem::path& file)
    : prints_json_(prints_json), path_(file), json_(frame, std::bind_front(&PredictionOutput::write_json, this)) {
  if (!file.empty()) file_.emplace(file);
}

void PredictionOutput::write_json(std::string_view text) {
  if (prints_json_) print_result(text);
  if (file_) file_->write(text);
}

void PredictionOutput::add(const v1::Prediction& prediction) {
  if (!prediction.mask().empty()) file_.reset();
  if (prints_json_ || file_) json_.add("predictions", prediction);
  release_row(/*has_successor=*/prediction.index() > 0);
  if (!prediction.error().empty()) {
    print_note("trainctl: {}: {}", printable(prediction.path()), printable(prediction.error()));
    has_errors_ = true;
  } else if (!prints_json_) {
    held_ = prediction;
  }
}

void PredictionOutput::release_row(bool has_successor) {
  if (!held_) return;
  std::vector<std::string> row = row_of(*held_, has_successor || held_->index() > 0);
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
  if (file_) print_note_text(describe_file(path_, file_->commit()));
}

}  // namespace traind::trainctl
