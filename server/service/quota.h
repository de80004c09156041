#pragma once

#include <atomic>
#include <memory>

#include "base/error.h"

namespace traind {

// Counts what is open against a limit. Thread-safe.
class Quota {
  struct GiveBack {
    void operator()(Quota* quota) const { --quota->taken_; }
  };

 public:
  using Slot = std::unique_ptr<Quota, GiveBack>;

  // `what` names the counted things in the error, such as "streams".
  Quota(int limit, const char* what) : limit_(limit), what_(what) {}

  // Throws kResourceExhausted at the limit. Destroying the slot frees it.
  Slot take() {
    Slot slot(this);
    if (++taken_ > limit_) fail(ErrorCode::kResourceExhausted, "{} {} are open, which is the limit", limit_, what_);
    return slot;
  }

 private:
  const int limit_;
  const char* what_;
  std::atomic<int> taken_ = 0;
};

}  // namespace traind
