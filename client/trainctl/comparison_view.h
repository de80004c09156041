#pragma once

#include <string>

#include "traind/v1/job.pb.h"

namespace traind::trainctl {

// A row for each setting, and then the winner.
std::string describe_comparison(const v1::Comparison& comparison);

// A row for each job.
std::string comparison_csv(const v1::Comparison& comparison);

}  // namespace traind::trainctl
