#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "server/store/events.h"

namespace traind {

// Writes events to the daemon's log and to the database. Thread-safe. A failure to store them is only logged.
class EventLog {
 public:
  // Each costs a write to the disk, and a caller needs no token to be refused.
  static constexpr int kRefusalsPerMinute = 100;

  explicit EventLog(Store& store) : store_(store) {}

  // The events of one call.
  void add(std::span<const EventRecord> records);
  // Drops an actor's refusals past the limit, and says so in the last one that it keeps.
  void add_refusal(EventRecord record);

 private:
  Store& store_;
  std::mutex mutex_;
  std::chrono::steady_clock::time_point minute_end_;
  std::map<std::string, int> refusals_;
};

}  // namespace traind
