#pragma once

#include <cstdint>

#include "traind/v1/job_service.pb.h"

// A call that uploads files: its limits, and its answer.
namespace traind {

inline constexpr int64_t kMaxUploadBytes = int64_t{8} << 30;  // For each file to predict on.
inline constexpr int64_t kMaxModelBytes = int64_t{1} << 30;
inline constexpr int kMaxUploads = 1000;
inline constexpr int kMaxFilesInOneCall = 100'000;  // Of UploadData.
inline constexpr int kMaxAveragedJobs = 32;

// Strips a Predict call's first reply down to the fields that describe the whole answer.
inline v1::PredictResponse without_lists(v1::PredictResponse first) {
  first.clear_predictions();
  first.clear_masks();
  first.clear_overlays();
  return first;
}

}  // namespace traind
