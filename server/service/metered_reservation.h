#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/data_cache.h"
#include "server/scheduler/scheduler.h"

namespace traind {

// Reserves memory for a worker that is still planning, and so cannot yet say what it will take. The reservation grows
// ahead of the worker's resident memory. A worker that outgrows it is stopped until there is room.
class MeteredReservation {
 public:
  // `check_wanted` is called several times a second during a wait, and ends it by throwing.
  MeteredReservation(Scheduler& scheduler, std::string device, DataCache cache, std::function<void()> check_wanted)
      : scheduler_(scheduler),
        device_(std::move(device)),
        cache_(std::move(cache)),
        check_wanted_(std::move(check_wanted)) {}

  // Grows the reservation to cover the worker. Call it every few milliseconds. Throws if no room is to be had.
  void cover(Worker& worker);
  void release();

 private:
  // Returns false if there is no room now.
  bool reserve_up_to(int64_t total);
  void stop(Worker& worker) const;

  Scheduler& scheduler_;
  const std::string device_;
  const DataCache cache_;
  const std::function<void()> check_wanted_;
  std::vector<Scheduler::Reserved> reservations_;
  int64_t bytes_ = 0;
};

}  // namespace traind
