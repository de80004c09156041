#pragma once

#include <grpcpp/support/status.h>

#include "base/error.h"

namespace traind {

grpc::StatusCode to_status_code(ErrorCode code);

// A status code with no counterpart becomes kInternal.
ErrorCode to_error_code(int status_code);

// "NOT_FOUND" and 404, as Google's API conventions have them.
const char* status_name(grpc::StatusCode code);
int http_status(grpc::StatusCode code);

}  // namespace traind
