#pragma once

#include <string>

#include "client/trainctl/terminal.h"
#include "traind/v1/job_service.pb.h"

namespace traind::trainctl {

// Replies as people read them: whole lines, safe to print.
std::string describe(const v1::Job& job);
std::string describe(const v1::Plan& plan);
std::string describe(const v1::ListDevicesResponse& list);
std::string describe(const v1::Profile& profile);
std::string describe_checkpoints(const v1::ListCheckpointsResponse& list, const v1::Job& job);
std::string describe_evaluation(const v1::Validation& evaluation, const v1::Job& job);

// The JSON that chrome://tracing and Perfetto open. The kernels lie end to end.
std::string chrome_trace(const v1::Profile& profile);

// A list of jobs, a page at a time. `table` starts as job_table().
Table job_table();
std::string describe(const v1::ListJobsResponse& list, Table& table);

// Parts of lines.
std::string model_name(const v1::JobSpec& spec);
std::string describe_file(const std::string& path, int64_t bytes);
// The job's metric comes first.
std::string describe_scores(const v1::Validation& validation, const v1::Job& job);
std::string format_time(const google::protobuf::Timestamp& time);
std::string format_loss(double loss);
std::string format_rate(double lr);
std::string format_speed(double samples_per_second);
std::string describe_wait(const v1::DataWait& wait);

void print_warning(const std::string& warning);

}  // namespace traind::trainctl
