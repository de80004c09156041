#pragma once

#include <atomic>

#include "traind/internal/worker.pb.h"

namespace traind {

// A task's link to whoever started it.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Takes progress, validations and checkpoints, in order. It is called from a thread of its own, so it may block, and
  // it must not throw.
  virtual void send(const internal::WorkerMessage& message) = 0;

  // Asked by the training thread after every step, so it must not block.
  virtual bool suspend_requested() = 0;

  // Shows that the task is getting on: a batch has been trained on, validated or predicted. Both are thread-safe.
  void count_batch() { ++batches_; }
  int64_t batches() const { return batches_; }

 private:
  std::atomic<int64_t> batches_ = 0;
};

}  // namespace traind
