#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "traind/v1/job.pb.h"

// Arranges an evaluation's lists for the terminal and the report. Results point into the validation.
namespace traind {

// Four decimals, or four significant digits for a value that is very small or very large.
std::string format_score(double value);

// The names of the scores that any class has, sorted.
std::vector<std::string> class_score_names(const v1::Validation& validation);

// The classes that have `score`, from its lowest value to its highest.
std::vector<const v1::ClassScores*> classes_by(const v1::Validation& validation, const std::string& score);

struct ConfusionMatrix {
  // The classes that are the truth or the prediction of some sample, in the model's order.
  std::vector<std::string_view> names;
  // By the true class, and then the predicted one.
  std::vector<std::vector<int64_t>> counts;
};

// Empty if the validation has no confusion, lacks some of its cells, or has more than `most_classes` in it.
std::optional<ConfusionMatrix> confusion_matrix(const v1::Validation& validation, size_t most_classes);

// The largest cells off the diagonal, at most `count` of them.
std::vector<const v1::ConfusionCell*> most_confused(const v1::Validation& validation, size_t count);

}  // namespace traind
