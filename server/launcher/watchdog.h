#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "traind/internal/worker.pb.h"

namespace traind {

// Tells a hung worker from a slow one. A worker is hung if it is silent for `timeout`, or if it finishes no batch for
// 30 timeouts and for 20 times as long as it has ever needed for one. Before its first batch, when it may be preparing
// data for hours, it is enough that it uses the processor. Waiting for its device is no hang, nor is
// waiting for a store, which the worker gives up by itself.
class Watchdog {
 public:
  using Seconds = std::chrono::duration<double>;

  explicit Watchdog(Seconds timeout) : timeout_(timeout) {}

  // Records a message from the worker. Returns whether it shows progress.
  bool hear(const internal::WorkerMessage& message);
  // Resets the stall timers, because this worker may be waiting for another rank that has just shown progress.
  void excuse();
  // Advances the timers by `time`. If the worker is now hung, returns why, as text to follow "the worker".
  std::optional<std::string> pass(Seconds time);

 private:
  void note_batch();
  void start_again();

  const Seconds timeout_;
  Seconds silence_{};
  // The time since the last sign of progress, and the worker's processor time at that sign.
  Seconds stall_{};
  double cpu_seconds_before_ = 0;
  Seconds since_batch_{};
  Seconds longest_batch_{};
  int64_t batches_ = 0;
  bool has_begun_ = false;
  double cpu_seconds_ = 0;
};

}  // namespace traind
