#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace traind::trainctl {

// A quick guess at a data folder's format and layout. The planner's full scan overrides it.
struct DataSurvey {
  std::string format;
  std::filesystem::path train;
  std::filesystem::path validation;  // Empty if there is no second set.
  // The first sample's extents, if the samples are volumes. Otherwise empty.
  std::vector<int64_t> extents;
};

// Looks at the folder itself, and at a `train` and a validation folder in it. Refuses one in which it finds no
// data, or photos that seem to be paired with masks.
DataSurvey survey_data(const std::filesystem::path& folder);

}  // namespace traind::trainctl
