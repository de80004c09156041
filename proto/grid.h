#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "traind/v1/job_service.pb.h"

namespace traind {

inline constexpr size_t kMaxGridJobs = 1000;
// The label that a grid's jobs share.
inline constexpr const char* kSweepLabel = "sweep";

// A field and the values that it takes, each as override_field() reads it.
struct GridAxis {
  std::string field;
  std::vector<std::string> values;
};

// Reads "optimizer.lr=1e-3,1e-4". Commas split values, except inside brackets, braces and double quotes. Spaces around
// a value are dropped.
GridAxis parse_grid_axis(std::string_view text);

struct GridPoint {
  v1::JobSpec spec;
  // The point's values, for messages, such as "optimizer.lr=1e-3, fold 0". Empty if the grid has only this point.
  std::string title;
};

// The request's jobs, in the order of Grid.ids. Each has a name of its own, and the label kSweepLabel, which is `sweep`
// unless the request sets it. Refuses a grid that is past a limit, or has the same job twice.
std::vector<GridPoint> expand_grid(const v1::SubmitGridRequest& request, const std::string& sweep);

}  // namespace traind
