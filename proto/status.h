#pragma once

#include <grpcpp/support/status_code_enum.h>

#include "base/error.h"

namespace traind {

grpc::StatusCode to_status_code(ErrorCode code);

// A status code with no counterpart becomes kInternal.
ErrorCode to_error_code(int status_code);

}  // namespace traind
