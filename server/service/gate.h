#pragma once

#include <grpcpp/support/status.h>

#include <functional>
#include <string>
#include <string_view>

#include "server/metrics/metrics.h"
#include "server/service/caller.h"
#include "server/service/event_log.h"
#include "server/service/open_calls.h"
#include "server/service/tokens.h"

namespace traind {

// A call as its transport knows it.
struct Call {
  std::string method;
  std::string_view authorization;
  // The request's `id`, if it has one.
  std::string id;
  // True once the other end is gone.
  std::function<bool()> has_left;
  // Wakes a handler that waits for the other end, when the token is revoked. It is called on another thread.
  std::function<void(const grpc::Status&)> interrupt = [](const grpc::Status&) {};
};

// What every call goes through, on any transport: the token, the rule of its RPC, the log of events, the mapping of
// errors, and the metrics. Thread-safe.
class Gate {
 public:
  using Handler = std::function<void(const Caller&)>;

  Gate(const Tokens& tokens, Store& store, Metrics& metrics)
      : tokens_(tokens), store_(store), metrics_(metrics), events_(store) {}

  // Runs `handle` if the caller may make the call. Returns OK, or the status for the error that was thrown. The call's
  // events have been stored by then.
  grpc::Status pass(const Call& call, const Handler& handle);

 private:
  class Visit;

  const Tokens& tokens_;
  const Store& store_;
  Metrics& metrics_;
  EventLog events_;
  OpenCalls open_calls_;
};

}  // namespace traind
