#include "server/launcher/query.h"

#include "base/error.h"
#include "proto/status.h"

namespace traind {
namespace {

// Data that is out of reach must not be taken for a daemon that is, for which clients wait and call again.
ErrorCode code_for_caller(ErrorCode code) {
  return code == ErrorCode::kUnavailable ? ErrorCode::kFailedPrecondition : code;
}

}  // namespace

internal::WorkerMessage run_query(Launcher& launcher, internal::DaemonMessage task, const v1::Device& device,
                                  std::string_view purpose, const QueryHooks& hooks) {
  constexpr std::chrono::milliseconds kPollInterval{100};
  constexpr std::chrono::milliseconds kMeterInterval{10};
  const std::unique_ptr<Worker> worker = launcher.launch(std::move(task), device, [](std::string_view) {});
  for (bool is_metered = hooks.meter != nullptr; !worker->hung_up();) {
    if (is_metered) hooks.meter(*worker);
    internal::WorkerMessage reply =
        worker->receive(is_metered ? kMeterInterval : kPollInterval).value_or(internal::WorkerMessage());
    switch (reply.kind_case()) {
      case internal::WorkerMessage::kFailure:
        if (reply.failure().cause() == internal::Failure::CAUSE_RESTART) throw RestartWanted(reply.failure().message());
        throw Error(code_for_caller(to_error_code(reply.failure().code())), reply.failure().message());
      case internal::WorkerMessage::kNeed:
        is_metered = false;
        hooks.admit(reply.need());
        worker->grant();
        break;
      case internal::WorkerMessage::kPredictions: hooks.collect(std::move(*reply.mutable_predictions())); break;
      case internal::WorkerMessage::kProgress:
      case internal::WorkerMessage::KIND_NOT_SET: break;
      default: return reply;
    }
    hooks.check_wanted();
  }
  fail(ErrorCode::kInternal, "the worker that {} {}", purpose, worker->wait());
}

}  // namespace traind
