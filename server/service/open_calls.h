#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/error.h"

namespace traind {

// Counts the open calls of viewers and members by name. Together they stay under the limits on connections, streams and
// threads, so an admin's call always finds room. Thread-safe.
class OpenCalls {
 public:
  static constexpr int kMostOfOne = 64;
  static constexpr int kMostOfAll = 208;
  // From this many calls on, the rest is kept for the names that have hardly any.
  static constexpr int kCrowd = 160;
  static constexpr int kMostOfOneInCrowd = 4;

  using Slot = std::unique_ptr<OpenCalls, std::function<void(OpenCalls*)>>;

  // Throws kResourceExhausted at a limit. Destroying the slot frees it.
  Slot take(const std::string& name) {
    const std::lock_guard lock(mutex_);
    int& own = by_name_[name];
    if (own >= kMostOfOne) fail(ErrorCode::kResourceExhausted, "{} has {} calls open, which is the limit", name, own);
    if (all_ >= (own < kMostOfOneInCrowd ? kMostOfAll : kCrowd)) {
      fail(ErrorCode::kResourceExhausted, "{} calls are open, {} of them by {}; try again later", all_, own, name);
    }
    ++own;
    ++all_;
    return {this, [&own](OpenCalls* calls) {
              const std::lock_guard freeing(calls->mutex_);
              --own;
              --calls->all_;
            }};
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int> by_name_;
  int all_ = 0;
};

}  // namespace traind
