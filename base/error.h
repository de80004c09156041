#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace traind {

// Named as gRPC's status codes are, so that transports need only one mapping.
enum class ErrorCode {
  kInvalidArgument,
  kNotFound,
  kPermissionDenied,
  kUnauthenticated,
  kFailedPrecondition,
  kResourceExhausted,
  kUnimplemented,
  kUnavailable,
  kDataLoss,
  kInternal,
};

// Its message is shown to users as it is: it gives the values and, where there is one, the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

// For input that the user can correct.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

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
