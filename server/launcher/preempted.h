#pragma once

#include "base/error.h"

namespace traind {

// Worker::wait() throws this if the cluster took the ranks' nodes for another job. It is no fault of their own job.
struct PreemptedByCluster : Error {
  explicit PreemptedByCluster(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

}  // namespace traind
