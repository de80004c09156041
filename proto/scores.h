#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "traind/v1/job.pb.h"

// What the worker, the daemon and the clients make of a validation's scores.
namespace traind {

struct Score {
  std::string_view name;  // As in validation.metric.
  double value;
};

// With no more classes than this, top5 is always 1, and so does not apply.
inline constexpr int kTop5Classes = 5;

// Those that apply, the usual metric first. The loss is not among them.
std::vector<Score> scores_of(const v1::Validation& validation);

// The value of `metric`, which is a score's name or "loss". There is none if it is absent or not a number.
std::optional<double> metric_of(const v1::Validation& validation, std::string_view metric);

// A metric's value, turned so that higher is better.
inline double merit_of(double value, std::string_view metric) { return metric == "loss" ? -value : value; }

}  // namespace traind
