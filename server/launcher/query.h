#pragma once

#include "base/error.h"
#include "server/launcher/launcher.h"

namespace traind {

// Thrown when a worker asks to be restarted: it has cached what it learnt of its GPU, so the next will do better.
struct RestartWanted : Error {
  explicit RestartWanted(const std::string& reason) : Error(ErrorCode::kInternal, reason) {}
};

struct QueryHooks {
  // Called several times a second. Any hook can end the query by throwing.
  std::function<void()> check_wanted;
  // Optional. Accounts for the worker's memory, and is called every few milliseconds until the worker sends its Need.
  std::function<void(Worker&)> meter;
  // Blocks until the memory that the worker needs is reserved.
  std::function<void(const internal::Need&)> admit;
  std::function<void(internal::Predictions)> collect;
};

// Runs a worker that does not train, and returns its outcome once it has exited. A failure that it reports is thrown as
// an Error with the same code (but never kUnavailable), or as RestartWanted. If it dies, the message starts "the worker
// that" + `purpose`.
internal::WorkerMessage run_query(Launcher& launcher, internal::DaemonMessage task, const v1::Device& device,
                                  std::string_view purpose, const QueryHooks& hooks);

}  // namespace traind
