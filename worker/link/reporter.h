#pragma once

#include <atomic>

#include "base/error.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// A failure that the daemon has a remedy for.
struct RemediableError : Error {
  RemediableError(const Error& error, internal::Failure::Cause cause) : Error(error), cause(cause) {}

  internal::Failure::Cause cause;
};

// A task's link to whoever started it.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Takes progress, validations, checkpoints and predictions, in order. It may block, and it must not throw.
  virtual void send(const internal::WorkerMessage& message) = 0;

  // Asked by the training thread after every step and validation batch, so it must not block.
  virtual bool suspend_requested() = 0;

  // Whether the job would lose a step at most if this worker left now. While so, an urgent Suspend ends it at once.
  virtual void set_free_to_leave(bool /*is_free*/) {}

  // For a query: asks for the memory, and returns once the daemon has reserved it.
  virtual void reserve(const internal::Need& need) = 0;

  // Shows that the task is getting on: a batch has been trained on, validated or predicted. Both are thread-safe.
  void count_batch() { ++batches_; }
  int64_t batches() const { return batches_; }

 private:
  std::atomic<int64_t> batches_ = 0;
};

}  // namespace traind
