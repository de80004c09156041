#pragma once

// What each field of a job file may be. The worker checks jobs against these rules, and the JSON Schemas state them.

#include <string>
#include <vector>

#include "traind/v1/job_spec.pb.h"

namespace traind {

// A resolved spec lists a weight for each class, and every message about the job carries that list.
inline constexpr int64_t kMaxClassWeights = 10'000;

// Checks each field by itself. Refuses a value that is out of range, and names the field by its path.
void check_fields(const v1::JobSpec& spec);

// Empty unless the field takes one of a fixed set of words.
std::vector<std::string> choices_of(const google::protobuf::FieldDescriptor& field);

bool is_required(const google::protobuf::FieldDescriptor& field);

}  // namespace traind
