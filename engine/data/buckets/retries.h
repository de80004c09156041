#pragma once

#include <atomic>
#include <chrono>

#include "engine/data/buckets/http.h"
#include "engine/data/buckets/outage.h"

namespace traind {

// What the requests to one store share.
struct StoreLink {
  // How long a request may fail without a byte of progress. With 0, it is sent once.
  const RetrySeconds patience;
  HttpPool pool;
  std::atomic<bool> has_answered = false;
};

// $TRAIND_STORE_TIMEOUT, or a minute.
RetrySeconds store_patience();

// The tries of one request. When they are spent, this gives up on the store, and throws.
class Retries {
 public:
  // `path` is what the request is for.
  Retries(StoreLink& link, std::string path);

  // Gives the reply, or else waits and gives nothing, if the failure is one that may pass.
  std::optional<HttpReply> send(const HttpRequest& request, const HttpSink& sink = {});
  // Waits before the next try.
  void wait(const std::string& why, RetrySeconds asked = {});
  // Some of what was asked for has come, so the failures so far no longer count.
  void note_progress();
  // For a fault of the daemon's keys or settings.
  [[noreturn]] void give_up(const std::string& why) const;

 private:
  using Clock = std::chrono::steady_clock;

  RetrySeconds time_left() const;
  void stop_if_hurried() const;

  StoreLink& link_;
  const std::string path_;
  StoreActivity activity_;
  Backoff backoff_;
  Clock::time_point start_ = Clock::now();
  int failures_ = 0;
};

}  // namespace traind
