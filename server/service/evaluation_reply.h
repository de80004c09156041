#pragma once

#include "traind/v1/job_service.pb.h"

namespace traind {

// Turns a worker's evaluation into the reply to `request`, with the report if that was asked for. The reply stays under
// the 4 MiB that gRPC clients accept by default: the last thumbnails give way first, and then the last mistakes.
v1::Validation evaluation_reply(const v1::EvaluateJobRequest& request, const v1::Job& job, v1::Validation evaluation);

}  // namespace traind
