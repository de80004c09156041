#include "engine/data/buckets/retries.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <thread>

#include "base/environment.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

constexpr RetrySeconds kUsualPatience = 60s;
constexpr RetrySeconds kMostPatience = 24h;
constexpr RetrySeconds kHurriedPatience = 2s;
constexpr RetrySeconds kLongestStall = 15s;
// A waiting request looks this often at whether it is still wanted.
constexpr RetrySeconds kGlance = 50ms;
constexpr int kLeastTries = 3;

// From 0.2 s to 20 s, or quicker where there is less time.
Backoff backoff_for(RetrySeconds patience) {
  patience = std::min(patience, kUsualPatience);
  return {patience / 300, patience / 3};
}

}  // namespace

RetrySeconds store_patience() {
  const std::string text = environment_variable("TRAIND_STORE_TIMEOUT");
  if (text.empty()) return kUsualPatience;
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || *end != '\0' || std::isnan(seconds) || seconds <= 0 || seconds > kMostPatience.count()) {
    fail(ErrorCode::kFailedPrecondition, "the daemon's TRAIND_STORE_TIMEOUT is {:?}, and must be seconds, up to {}",
         text, kMostPatience.count());
  }
  return RetrySeconds(seconds);
}

Retries::Retries(StoreLink& link, std::string path)
    : link_(link), path_(std::move(path)), backoff_(backoff_for(link.patience)) {}

std::optional<HttpReply> Retries::send(const HttpRequest& request, const HttpSink& sink) {
  stop_if_hurried();
  const RetrySeconds stall =
      link_.patience == 0s ? kLongestStall : std::clamp(link_.patience / 4, RetrySeconds(1s), kLongestStall);
  HttpReply reply = link_.pool.send(request, sink, [&](RetrySeconds quiet) {
    const Haste haste = store_haste();
    return haste == Haste::kNoRequests || quiet > (haste == Haste::kNone ? stall : kHurriedPatience);
  });
  if (may_pass_status(reply.status)) {
    wait(fmt::format("HTTP {}", reply.status), reply.retry_after);
  } else if (may_pass(reply.result)) {
    wait(reply.problem);
  } else if (reply.result != CURLE_OK) {
    give_up(
        fmt::format("{}; check the daemon's {}", reply.problem,
                    reply.result == CURLE_PEER_FAILED_VERIFICATION ? "SSL_CERT_FILE" : "endpoint and proxy settings"));
  } else {
    return reply;
  }
  return std::nullopt;
}

// A store that has never answered is more likely misnamed, and someone is waiting to hear that.
RetrySeconds Retries::time_left() const {
  const RetrySeconds patience = link_.has_answered ? link_.patience : link_.patience / 4;
  return (store_haste() == Haste::kNone ? patience : std::min(patience, kHurriedPatience)) - (Clock::now() - start_);
}

void Retries::wait(const std::string& why, RetrySeconds asked) {
  stop_if_hurried();
  const RetrySeconds spent = Clock::now() - start_;
  const bool has_tried_enough = ++failures_ >= kLeastTries || link_.patience == 0s || store_haste() != Haste::kNone;
  if (has_tried_enough && time_left() <= 0s) {
    give_up_on_store(
        {ErrorCode::kUnavailable, path_,
         fmt::format("{} is out of reach: {} ({} tries in {:.1f} s)", path_, why, failures_, spent.count())});
  }
  if (spent > std::min(link_.patience, kUsualPatience) / 20)
    activity_.note_trouble(fmt::format("retrying {}: {}", path_, why));
  for (RetrySeconds left = backoff_.next(asked); left > 0s && time_left() > 0s; left -= kGlance) {
    std::this_thread::sleep_for(std::min(left, kGlance));
    stop_if_hurried();
  }
}

void Retries::note_progress() {
  link_.has_answered = true;
  start_ = Clock::now();
  failures_ = 0;
  backoff_ = backoff_for(link_.patience);
}

void Retries::give_up(const std::string& why) const {
  give_up_on_store({ErrorCode::kFailedPrecondition, path_, fmt::format("cannot read {}: {}", path_, why)});
}

void Retries::stop_if_hurried() const {
  if (store_haste() != Haste::kNoRequests) return;
  give_up_on_store({ErrorCode::kUnavailable, path_, fmt::format("the job was suspended while it read {}", path_)});
}

}  // namespace traind
