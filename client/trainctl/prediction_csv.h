#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "traind/v1/job_service.pb.h"

namespace traind::trainctl {

std::map<std::string, const v1::Output*> outputs_by_name(const v1::Prediction& prediction);

// Writes predictions as they come, a row for each sample. The columns are path and index; label, labels or mask, where
// the job predicts one of them; each class's probability, each target's value or each number of a graph's outputs; any
// embedding; and error. A detector has a row for each box instead, and an empty one for a photo that has none.
class PredictionCsv {
 public:
  using Write = std::function<void(std::string_view)>;

  // `separator` joins the labels of one sample.
  PredictionCsv(const v1::PredictResponse& frame, std::string separator, Write write);

  void add(const v1::Prediction& prediction);
  void finish();

 private:
  // Takes the columns from `example`, and writes the header and the rows that waited for it.
  void begin(const v1::Prediction& example);
  void add_row(const v1::Prediction& prediction);
  void add_boxes(const v1::Prediction& prediction);

  std::vector<std::string> classes_;
  const bool has_boxes_;
  const std::string separator_;
  const Write write_;
  // "label", "labels", "mask", or empty for values. Unset until a prediction without an error has shown which.
  std::optional<std::string> answer_column_;
  int embedding_size_ = 0;
  std::vector<v1::Prediction> early_errors_;
  std::string unwritten_;
};

}  // namespace traind::trainctl
