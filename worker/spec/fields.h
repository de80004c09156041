#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "traind/v1/job_spec.pb.h"

namespace traind {

using Warnings = std::vector<std::string>;

// Checks each field by itself, and names it by its path. Refuses a value out of range, and throws kUnimplemented for
// one that asks for what is not built yet.
void check_fields(const v1::JobSpec& spec);

// For a field that has no meaning in this job: clears it with a warning, or refuses it unless it is `harmless`.
// Does nothing if it is not set. `prefix` is the path of `message`, with its dot.
void drop_field(google::protobuf::Message& message, std::string_view prefix, const std::string& name, bool harmless,
                std::string_view why, Warnings& warnings);

// Runs `action`, and puts `subject` before the message of any Error. What is missing there is the job file's fault.
template <typename Action>
auto about(std::string_view subject, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    const ErrorCode code = error.code() == ErrorCode::kNotFound ? ErrorCode::kInvalidArgument : error.code();
    fail(code, "{}: {}", subject, error.what());
  }
}

}  // namespace traind
