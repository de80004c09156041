#include "server/launcher/errand.h"

#include "base/error.h"
#include "proto/status.h"

namespace traind {

internal::WorkerMessage run_errand(Launcher& launcher, internal::DaemonMessage task, const v1::Device& device,
                                   std::string_view purpose, const std::function<void()>& check_wanted) {
  constexpr std::chrono::milliseconds kPollInterval{100};
  const std::unique_ptr<Worker> worker = launcher.launch(std::move(task), device, [](std::string_view) {});
  while (!worker->hung_up()) {
    std::optional<internal::WorkerMessage> reply = worker->receive(kPollInterval);
    if (reply && reply->has_failure()) throw Error(to_error_code(reply->failure().code()), reply->failure().message());
    if (reply) return std::move(*reply);
    check_wanted();
  }
  fail(ErrorCode::kInternal, "the worker that {} {}", purpose, worker->wait());
}

}  // namespace traind
