#pragma once

#include <grpcpp/support/status.h>

#include <functional>
#include <string>
#include <string_view>

#include "server/metrics/metrics.h"
#include "server/service/caller.h"
#include "server/service/token.h"

namespace traind {

// What every call goes through, on any transport: the token, the mapping of errors, and the metrics. Thread-safe.
class Gate {
 public:
  Gate(std::string_view token, Metrics& metrics) : token_(token), metrics_(metrics) {}

  // Runs `handle` if `authorization` holds the token. Returns OK, or the status for the error that was thrown.
  grpc::Status pass(const std::string& method, std::string_view authorization, const Caller& caller,
                    const std::function<void()>& handle) const;

 private:
  Token token_;
  Metrics& metrics_;
};

}  // namespace traind
