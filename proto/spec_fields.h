#pragma once

#include <google/protobuf/struct.pb.h>

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "traind/v1/job_spec.pb.h"

namespace traind {

using SpecFields = std::map<std::string, google::protobuf::Value>;

// The fields that a spec sets, by the paths that override_field() takes, such as "phases.0.size". A list of plain
// values is one field. Labels are left out.
SpecFields fields_of(const v1::JobSpec& spec);

// A value as people read it: JSON with sorted keys, but a text has no quotes unless it is inside a list or an object.
std::string text_of(const google::protobuf::Value& value);

// Cuts UTF-8 text to at most `bytes`, between characters. It ends in "..." if anything was cut.
std::string shortened(std::string_view text, size_t bytes);

}  // namespace traind
