#include "client/trainctl/prediction_csv.h"

#include <fmt/format.h>
#include <google/protobuf/stubs/strutil.h>

#include <set>
#include <utility>

#include "client/trainctl/csv.h"
#include "proto/prediction_json.h"

namespace traind::trainctl {
namespace {

constexpr size_t kMostUnwrittenBytes = 64 << 10;

std::string answer_column_of(const v1::Prediction& example) {
  if (!example.mask().empty()) return "mask";
  if (!example.label().empty()) return "label";
  return example.probabilities().empty() ? "" : "labels";
}

// Each cell follows a comma. Without numbers, there are `count` empty ones.
std::string cells_of(const google::protobuf::RepeatedField<float>& numbers, size_t count) {
  return numbers.empty() ? std::string(count, ',') : fmt::format(",{}", fmt::join(numbers, ","));
}

}  // namespace

std::map<std::string, const v1::Output*> outputs_by_name(const v1::Prediction& prediction) {
  std::map<std::string, const v1::Output*> outputs;
  for (const auto& [name, output] : prediction.outputs()) outputs.emplace(name, &output);
  return outputs;
}

PredictionCsv::PredictionCsv(const v1::PredictResponse& frame, std::string separator, Write write)
    : classes_(frame.classes().begin(), frame.classes().end()),
      has_boxes_(is_from_detector(frame)),
      separator_(std::move(separator)),
      write_(std::move(write)) {
  if (has_boxes_) unwritten_ = "path,label,score,x,y,width,height,error\n";
}

void PredictionCsv::add(const v1::Prediction& prediction) {
  if (has_boxes_) return add_boxes(prediction);
  if (!answer_column_ && !prediction.error().empty()) return early_errors_.push_back(prediction);
  if (!answer_column_) begin(prediction);
  add_row(prediction);
}

void PredictionCsv::finish() {
  if (!answer_column_ && !has_boxes_) begin({});
  write_(std::exchange(unwritten_, ""));
}

void PredictionCsv::begin(const v1::Prediction& example) {
  answer_column_ = answer_column_of(example);
  if (!example.mask().empty()) classes_.clear();
  // An array's targets have no names, so they go by their numbers.
  while (std::ssize(classes_) < example.values_size()) classes_.push_back(std::to_string(classes_.size()));
  if (!example.outputs().empty()) classes_.clear();
  for (const auto& [name, output] : outputs_by_name(example)) {
    for (int index = 0; index < output->values_size(); ++index) {
      classes_.push_back(output->values_size() == 1 ? name : fmt::format("{}_{}", name, index));
    }
  }
  unwritten_ = answer_column_->empty() ? "path,index" : "path,index," + *answer_column_;
  std::set<std::string> own{"path", "index", *answer_column_, "error"};
  std::string embedding_columns;
  for (embedding_size_ = 0; embedding_size_ < example.embedding_size(); ++embedding_size_) {
    embedding_columns += ',' + *own.insert(fmt::format("embedding_{}", embedding_size_)).first;
  }
  for (const std::string& name : classes_) unwritten_ += ',' + csv_cell(own.contains(name) ? name + '_' : name);
  unwritten_ += embedding_columns + ",error\n";
  for (const v1::Prediction& error : std::exchange(early_errors_, {})) add_row(error);
}

void PredictionCsv::add_row(const v1::Prediction& prediction) {
  unwritten_ += fmt::format("{},{}", csv_cell(prediction.path()), prediction.index());
  if (!answer_column_->empty()) {
    // A prediction has at most one of the three.
    unwritten_ += ',' + csv_cell(fmt::format("{}{}{}", prediction.mask(), prediction.label(),
                                             fmt::join(prediction.labels(), separator_)));
  }
  const auto& numbers = prediction.values().empty() ? prediction.probabilities() : prediction.values();
  for (const auto& [name, output] : outputs_by_name(prediction)) unwritten_ += cells_of(output->values(), 0);
  if (prediction.outputs().empty()) unwritten_ += cells_of(numbers, classes_.size());
  unwritten_ += cells_of(prediction.embedding(), embedding_size_);
  unwritten_ += ',' + csv_cell(prediction.error()) + '\n';
  if (unwritten_.size() >= kMostUnwrittenBytes) write_(std::exchange(unwritten_, ""));
}

void PredictionCsv::add_boxes(const v1::Prediction& prediction) {
  const std::string path = csv_cell(prediction.path());
  if (prediction.boxes().empty()) unwritten_ += fmt::format("{},,,,,,,{}\n", path, csv_cell(prediction.error()));
  for (const v1::Box& box : prediction.boxes()) {
    unwritten_ += fmt::format("{},{},{},{},{},{},{},\n", path, csv_cell(box.label()),
                              google::protobuf::SimpleFtoa(box.score()), box.x(), box.y(), box.width(), box.height());
  }
  write_(std::exchange(unwritten_, ""));
}

}  // namespace traind::trainctl
