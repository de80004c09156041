#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "server/service/caller.h"
#include "server/service/turns.h"
#include "server/store/store.h"

namespace traind {

// Each throws kPermissionDenied, with `action` as the subject of its message.
void check_role(const Caller& caller, Role least, std::string_view action);
void check_owner(const Caller& caller, const std::string& job_id, const std::string& owner, std::string_view action);

// What a member's jobs may ask for, and a member's share of the queue and of the workers. An admin passes every check.
// Thread-safe.
class JobRights {
 public:
  // One less than there are planners, or workers for queries.
  static constexpr int kWorkersOfOne = 3;

  JobRights(const Store& store, int32_t max_priority, size_t max_queued_jobs)
      : store_(store), max_priority_(max_priority), max_queued_jobs_(max_queued_jobs) {}

  v1::Identity identity_of(const Caller& caller) const;
  // Throws kPermissionDenied if only an admin may ask for this spec. Check it as it was sent, and as it was planned.
  void check_spec(const Caller& caller, const v1::JobSpec& spec) const;
  // Throws kResourceExhausted unless the caller may queue this many more jobs. One member gets a quarter of the queue,
  // and its last tenth is for admins.
  void check_room(const Caller& caller, size_t jobs = 1) const;
  // Waits until the caller has fewer than kWorkersOfOne calls that start workers. `check_wanted` is as in Turns.
  Turns::Turn take_turn(const Caller& caller, const std::function<void()>& check_wanted);

 private:
  const Store& store_;
  const int32_t max_priority_;
  const size_t max_queued_jobs_;
  std::mutex mutex_;
  std::map<std::string, Turns> turns_;
};

}  // namespace traind
