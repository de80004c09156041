#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/scheduler/scheduler.h"

namespace traind {

// The ledger's entry for a worker that is still planning, and so cannot yet say what it will take. The loan stays ahead
// of the worker's resident memory. A worker that has outgrown it is stopped until there is room.
class MeteredLoan {
 public:
  // `check_wanted` is called several times a second during a wait, and ends it by throwing.
  MeteredLoan(Scheduler& scheduler, std::string device, std::function<void()> check_wanted)
      : scheduler_(scheduler), device_(std::move(device)), check_wanted_(std::move(check_wanted)) {}

  // Call it every few milliseconds. Throws if no room is to be had.
  void cover(Worker& worker);
  void give_back();

 private:
  // False if there is no room now.
  bool borrow_up_to(int64_t total);

  Scheduler& scheduler_;
  const std::string device_;
  const std::function<void()> check_wanted_;
  std::vector<Scheduler::Borrowed> loans_;
  int64_t bytes_ = 0;
};

}  // namespace traind
