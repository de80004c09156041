#pragma once

#include <filesystem>
#include <optional>

#include "client/trainctl/output_file.h"
#include "client/trainctl/terminal.h"
#include "proto/json.h"
#include "traind/v1/job_service.pb.h"

namespace traind::trainctl {

// Prints predictions as they come, and writes them to a file. It holds about a mebibyte of them at most.
class PredictionOutput {
 public:
  // `frame` has the classes and the step. `file` gets the JSON, unless it is empty or the predictions are masks.
  PredictionOutput(const v1::PredictResponse& frame, bool prints_json, const std::filesystem::path& file);
  PredictionOutput(const PredictionOutput&) = delete;

  // A prediction that has an error is also reported on standard error.
  void add(const v1::Prediction& prediction);
  void finish();
  bool has_errors() const { return has_errors_; }

 private:
  void write_json(std::string_view text);
  // Adds the held prediction to the table. A sample is numbered if its file has several, which is known only once the
  // next prediction has come.
  void release_row(bool has_successor);

  const bool prints_json_;
  const std::filesystem::path path_;
  std::optional<OutputFile> file_;
  JsonStream json_;
  Table table_;
  size_t table_bytes_ = 0;
  std::optional<v1::Prediction> held_;
  bool has_errors_ = false;
};

}  // namespace traind::trainctl
