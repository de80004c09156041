#include "server/scheduler/store_watch.h"

#include <algorithm>

#include "server/launcher/query.h"

namespace traind {

using namespace std::chrono_literals;

void StoreWatch::note(const std::string& job_id, const std::string& path) {
  waits_.erase(job_id);
  if (!path.empty()) waits_[job_id] = {path};
}

bool StoreWatch::is_waiting(const std::string& job_id) {
  constexpr Clock::duration kLongestInterval = 1min;
  const Clock::time_point now = Clock::now();
  if (answer_.valid() && answer_.wait_for(0s) == std::future_status::ready) {
    const bool is_back = answer_.get();
    std::erase_if(waits_, [&](const auto& entry) { return is_back && entry.second.path == asked_path_; });
    for (auto& [id, wait] : waits_) {
      if (wait.path == asked_path_) wait.next_try = now + std::min((now - wait.start) / 4, kLongestInterval);
    }
  }
  const auto own = waits_.find(job_id);
  if (own == waits_.end()) return false;
  if (!answer_.valid() && now >= own->second.next_try) {
    asked_path_ = own->second.path;
    answer_ = std::async(std::launch::async, &StoreWatch::reaches, this, asked_path_);
  }
  return true;
}

bool StoreWatch::reaches(const std::string& path) const {
  internal::DaemonMessage task;
  task.mutable_reach()->set_path(path);
  const auto check_wanted = [&] {
    if (is_stopping_) fail(ErrorCode::kUnavailable, "the daemon is stopping");
  };
  try {
    run_query(launcher_, std::move(task), device_, "asked the store", {check_wanted});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace traind
