#pragma once

#include <string>

#include "traind/v1/job_service.pb.h"

namespace traind::trainctl {

// Replies as people read them: whole lines, safe to print.
std::string describe(const v1::Job& job);
std::string describe(const v1::Plan& plan);
std::string describe(const v1::ListJobsResponse& list);
std::string describe(const v1::History& history);
std::string describe(const v1::ListCheckpointsResponse& list);
std::string describe(const v1::ListDevicesResponse& list);
std::string describe(const v1::Validation& validation);
// Leaves out the files that could not be read.
std::string describe(const v1::PredictResponse& answer);
std::string describe(const v1::Profile& profile);

// The JSON that chrome://tracing and Perfetto open. The kernels lie end to end.
std::string chrome_trace(const v1::Profile& profile);

// A row for each step that was recorded or validated. It holds nothing but numbers.
std::string history_csv(const v1::History& history);

// Parts of lines.
std::string model_name(const v1::JobSpec& spec);
std::string describe_file(const std::string& path, int64_t bytes);
std::string describe_scores(const v1::Validation& validation);
std::string format_speed(double samples_per_second);

void print_warning(const std::string& warning);

}  // namespace traind::trainctl
