#include "server/service/gate.h"

#include "proto/status.h"
#include "server/log.h"
#include "server/strings.h"

namespace traind {

grpc::Status Gate::pass(const std::string& method, std::string_view authorization, const Caller& caller,
                        const std::function<void()>& handle) const {
  const auto start = std::chrono::steady_clock::now();
  grpc::Status status;
  try {
    token_.check(authorization);
    handle();
  } catch (const Error& error) {
    status = {to_status_code(error.code()), as_message(error.what())};
  } catch (const std::exception& error) {
    status = {grpc::INTERNAL, as_message(error.what())};
  }
  const grpc::StatusCode counted = !status.ok() && caller.has_left() ? grpc::CANCELLED : status.error_code();
  if (counted == grpc::INTERNAL) log_warning("{} failed: {}", method, status.error_message());
  metrics_.observe_call(method, status_name(counted), std::chrono::steady_clock::now() - start);
  return status;
}

}  // namespace traind
