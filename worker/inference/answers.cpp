#include "worker/inference/answers.h"

#include <cmath>

#include "base/utf8.h"
#include "engine/data/boxes/drawing.h"

namespace traind {
namespace {

constexpr int64_t kMessageBytes = 256 << 10;

void add_entry(Legend& legend, const std::string& name, const std::string& colour) {
  v1::LegendEntry& entry = *legend.Add();
  entry.set_name(name);
  entry.set_color(colour);
}

}  // namespace

Legend legend_of(std::span<const std::string> names, int64_t classes, bool has_ignored) {
  Legend legend;
  for (int64_t index = 1; index < classes; ++index) {
    add_entry(legend, index < std::ssize(names) ? names[index] : std::to_string(index), class_colour(index));
  }
  if (has_ignored) add_entry(legend, "ignored", ignored_colour());
  return legend;
}

Legend box_legend(std::span<const std::string> names) {
  Legend legend;
  for (int32_t label = 0; label < std::ssize(names); ++label) add_entry(legend, names[label], box_colour(label));
  return legend;
}

Answers::Answers(const std::vector<std::string>& classes, Reporter& reporter, const Legend& legend,
                 std::span<const int32_t> category_ids)
    : reporter_(reporter) {
  message_.mutable_predictions()->mutable_category_ids()->Assign(category_ids.begin(), category_ids.end());
  *message_.mutable_predictions()->mutable_legend() = legend;
  message_.mutable_predictions()->mutable_classes()->Assign(classes.begin(), classes.end());
  flush();
}

void Answers::add(v1::Prediction prediction) {
  bytes_ += prediction.SpaceUsedLong();
  *message_.mutable_predictions()->add_predictions() = std::move(prediction);
  if (bytes_ >= kMessageBytes) flush();
}

void Answers::flush() {
  if (message_.has_predictions()) reporter_.send(std::exchange(message_, {}));
  bytes_ = 0;
}

void interpret_row(const TaskDef& task, const std::vector<std::string>& names, std::span<const float> row,
                   v1::Prediction& prediction) {
  if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); })) {
    prediction.set_error("the model's outputs are not finite; look for NaN and infinity in it");
    return;
  }
  const Answer answer = task.interpret(row);
  (answer.are_probabilities ? prediction.mutable_probabilities() : prediction.mutable_values())
      ->Assign(row.begin(), row.end());
  if (answer.label) prediction.set_label(names.at(*answer.label));
  for (const int64_t label : answer.labels) prediction.add_labels(names.at(label));
}

std::optional<v1::Prediction> fault_in(std::span<const internal::Input* const> files,
                                       const std::function<void()>& read) {
  try {
    read();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument && error.code() != ErrorCode::kDataLoss) throw;
    std::string reason = error.what();
    for (const internal::Input* input : files) {  // The caller knows nothing of the uploaded copies.
      const size_t at = reason.find(input->file());
      if (at != std::string::npos) reason.replace(at, input->file().size(), input->name());
    }
    v1::Prediction prediction;
    prediction.set_path(files.front()->name());
    prediction.set_error(valid_utf8(reason));
    return prediction;
  }
}

}  // namespace traind
