#pragma once

// How this process gets on with its buckets' stores. A worker has one task, so once a store has stayed away, every
// later request fails at once, and so does the task, even if a format has swallowed the first error. Thread-safe.

#include <optional>
#include <string>

#include "base/error.h"

namespace traind {

struct StoreOutage {
  // kUnavailable, or kFailedPrecondition if the daemon's keys or settings are at fault.
  ErrorCode code;
  // What could not be read.
  std::string path;
  std::string message;
};

// Records it unless there is one already, and throws the first.
[[noreturn]] void give_up_on_store(StoreOutage outage);
std::optional<StoreOutage> store_outage();
void throw_if_store_away();

// For a job that is being suspended: requests that fail are soon given up, or else all of them at once.
enum class Haste { kNone, kBriefRetries, kNoRequests };
void hurry_store_requests(Haste haste);
Haste store_haste();

// Whether a request has been under way since the last call.
bool take_store_activity();
// Why some request is being tried again and again. Empty if none is.
std::string store_trouble();

// Lives as long as one request does, with its retries.
class StoreActivity {
 public:
  StoreActivity();
  StoreActivity(const StoreActivity&) = delete;
  ~StoreActivity();

  void note_trouble(std::string trouble);

 private:
  bool is_troubled_ = false;
};

}  // namespace traind
