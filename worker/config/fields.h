#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "traind/v1/job_spec.pb.h"

namespace traind {

using Warnings = std::vector<std::string>;

// For a field that has no meaning in this job: clears it with a warning, or refuses it unless it is `harmless`.
// Does nothing if it is not set. `prefix` is the path of `message`, with its dot.
void drop_field(google::protobuf::Message& message, std::string_view prefix, const std::string& name, bool harmless,
                std::string_view why, Warnings& warnings);

}  // namespace traind
