#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "traind/v1/job.pb.h"

// A validation's scores, for the worker, the daemon and the clients. Nothing here knows a task.
namespace traind {

struct Score {
  std::string_view name;  // Points into the validation.
  double value;
};

// Fills `scores`, and the fields that repeat some of them.
void set_scores(v1::Validation& validation, const std::map<std::string, double>& scores);

// The score called `first`, if there is one, and then the others by name. The loss is not among them.
std::vector<Score> scores_of(const v1::Validation& validation, std::string_view first = {});

// The value of `metric`, which is a score's name or "loss". There is none if it is absent or not a number.
std::optional<double> metric_of(const v1::Validation& validation, std::string_view metric);

// A value of the job's metric, turned so that higher is better.
inline double merit_of(double value, const v1::ValidationSpec& spec) { return spec.mode() == "min" ? -value : value; }

}  // namespace traind
