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

// Parts of lines.
std::string describe_scores(const v1::Validation& validation);
std::string format_speed(double samples_per_second);

void print_warning(const std::string& warning);

}  // namespace traind::trainctl
