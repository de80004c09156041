#pragma once

#include <cstddef>
#include <string_view>

#include "traind/v1/job_spec.pb.h"

namespace traind {

inline constexpr size_t kMaxJobFileBytes = size_t{1} << 20;
inline constexpr size_t kMaxJobFileDepth = 32;

// Reads a job file's text. Refuses bad syntax by line and column, and a duplicate key, an unknown field or a wrong type
// by the field's path. Whether the values make a job is for the planner to say.
v1::JobSpec parse_job_file(std::string_view text);

// Applies "optimizer.lr=0.1", "phases.0.size=64" or "labels.team=vision". The value is JSON, or else text; a text field
// takes numbers, lists and the like as typed. `null` unsets a field. If this throws, `spec` is unchanged.
void override_field(v1::JobSpec& spec, std::string_view assignment);

}  // namespace traind
