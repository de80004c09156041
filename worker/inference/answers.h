#pragma once

#include <functional>
#include <optional>
#include <span>

#include "engine/tasks/task.h"
#include "worker/link/reporter.h"

namespace traind {

using Legend = google::protobuf::RepeatedPtrField<v1::LegendEntry>;

// The colours of a model's classes, but for the background. One without a name goes by its number.
Legend legend_of(std::span<const std::string> names, int64_t classes, bool has_ignored);
// Those of a detector's classes.
Legend box_legend(std::span<const std::string> names);

// Sends predictions in the order in which they are added, in messages of a bounded size.
class Answers {
 public:
  // What it holds at the most, with the copy that is being sent.
  static constexpr int64_t kBytes = 4 << 20;

  Answers(const std::vector<std::string>& classes, Reporter& reporter, const Legend& legend = {},
          std::span<const int32_t> category_ids = {});

  void add(v1::Prediction prediction);
  // Sends what it holds. Call it after the last.
  void flush();

 private:
  Reporter& reporter_;
  internal::WorkerMessage message_;
  int64_t bytes_ = 0;
};

// Gives a prediction what one sample's row of a task's predictions means, or an error if it is not finite.
void interpret_row(const TaskDef& task, const std::vector<std::string>& names, std::span<const float> row,
                   v1::Prediction& prediction);

// Runs `read`. If it fails for a fault of the input, gives the prediction that says so. An input is a file, or a file
// for each channel.
std::optional<v1::Prediction> fault_in(std::span<const internal::Input* const> files,
                                       const std::function<void()>& read);

}  // namespace traind
