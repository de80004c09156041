#pragma once

#include "base/error.h"
#include "server/launcher/launcher.h"

namespace traind {

// The worker has stored what it learnt of its GPU, and another one will do better.
struct RestartWanted : Error {
  explicit RestartWanted(const std::string& reason) : Error(ErrorCode::kInternal, reason) {}
};

struct ErrandHooks {
  // Called several times a second. Any of these ends the errand by throwing.
  std::function<void()> check_wanted;
  // Called every few milliseconds until the worker has said what it needs, if it is set.
  std::function<void(Worker&)> meter;
  // Returns once the worker may take what it needs.
  std::function<void(const internal::Need&)> admit;
  std::function<void(internal::Predictions)> collect;
};

// Runs a worker that trains nothing, and returns its outcome once it has gone. A worker's failure is thrown as it is,
// or as RestartWanted.
// If it dies, the error calls it "the worker that" `purpose`.
internal::WorkerMessage run_errand(Launcher& launcher, internal::DaemonMessage task, const v1::Device& device,
                                   std::string_view purpose, const ErrandHooks& hooks);

}  // namespace traind
