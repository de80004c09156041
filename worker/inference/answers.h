#pragma once

#include <functional>
#include <optional>

#include "worker/link/reporter.h"

namespace traind {

// Sends predictions in the order in which they are added, in messages of a bounded size.
class Answers {
 public:
  // What it holds at the most, with the copy that is being sent.
  static constexpr int64_t kBytes = 4 << 20;

  Answers(const std::vector<std::string>& classes, Reporter& reporter);

  void add(v1::Prediction prediction);
  // Sends what it holds. Call it after the last.
  void flush();

 private:
  Reporter& reporter_;
  internal::WorkerMessage message_;
  int64_t bytes_ = 0;
};

// Runs `read`. If it fails for a fault of the input, gives the prediction that says so.
std::optional<v1::Prediction> fault_in(const internal::Input& input, const std::function<void()>& read);

}  // namespace traind
