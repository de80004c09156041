#include "server/webhooks/webhooks.h"

#include <utility>

#include "base/http/retry.h"
#include "server/log.h"
#include "server/webhooks/message.h"

namespace traind {
namespace {

using Clock = std::chrono::steady_clock;

constexpr RetrySeconds kLongestRetryAfter = std::chrono::hours(1);

DeliveryStore::Time time_after(RetrySeconds wait) {
  return std::chrono::ceil<std::chrono::seconds>(std::chrono::system_clock::now() + wait);
}

}  // namespace

void Webhooks::start() {
  for (const auto& [webhook, url] : options_.urls) {
    log_info("jobs may notify the webhook {}", webhook);
    for (const char* result : {"delivered", "failed", "abandoned"}) metrics_.count_deliveries(webhook, result, 0);
    threads_.emplace_back([this, name = webhook](const std::stop_token& stop) { serve(name, stop); });
  }
}

void Webhooks::review_unknown() {
  try {
    for (const std::string& webhook : deliveries_.webhooks()) {
      if (options_.urls.contains(webhook)) continue;
      abandon_old(webhook, "the daemon has no such webhook any more");
      if (const int64_t count = deliveries_.count(webhook); count > 0) {
        log_warning("messages that wait for a daemon with the webhook {}: {}", webhook, count);
      }
    }
  } catch (const std::exception& error) {
    log_warning("cannot look through the webhooks' messages: {}", error.what());
  }
}

void Webhooks::note_end(const v1::Job& job) {
  if (job.spec().notify().empty()) return;
  for (const std::string& webhook : job.spec().notify()) {
    if (options_.urls.contains(webhook)) continue;
    log_warning("job {}: its message waits for a daemon with the webhook {}", job.id(), webhook);
  }
  const std::lock_guard lock(mutex_);
  ++ends_;
  ended_.notify_all();
}

void Webhooks::serve(const std::string& webhook, const std::stop_token& stop) {
  Backoff backoff(options_.first_wait, options_.longest_wait);
  bool is_failing = false;
  Clock::time_point failing_since;
  while (!stop.stop_requested()) {
    try {
      const std::optional<Delivery> delivery = await_delivery(webhook, stop);
      if (!delivery) return;
      const PostResult result = post_json(options_.urls.at(webhook), delivery->id, message_body(*delivery), stop);
      if (result.verdict == PostResult::kTryAgain && stop.stop_requested()) return;
      settle(webhook, *delivery, result);
      if (result.verdict != PostResult::kTryAgain) {
        if (std::exchange(is_failing, false)) log_info("webhook {}: it answers again", webhook);
        backoff = Backoff(options_.first_wait, options_.longest_wait);
        continue;
      }
      if (!std::exchange(is_failing, true)) {
        log_warning("webhook {}: {}; its messages will be tried again", webhook, result.problem);
        failing_since = Clock::now();
      }
      if (Clock::now() - failing_since >= options_.least_failing) abandon_old(webhook, result.problem);
    } catch (const std::exception& error) {
      log_warning("webhook {}: {}", webhook, error.what());
    }
    sleep_for(backoff.next(), stop);
  }
}

std::optional<Delivery> Webhooks::await_delivery(const std::string& webhook, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = ends_; !stop.stop_requested(); seen = ends_) {
    lock.unlock();
    metrics_.observe_pending_deliveries(webhook, deliveries_.count(webhook));
    const RetrySeconds asked = deliveries_.not_before(webhook) - std::chrono::system_clock::now();
    // A longer wait means that the clock has been set back.
    const bool is_held = asked > RetrySeconds::zero() && asked <= 2 * kLongestRetryAfter;
    if (std::optional<Delivery> delivery = deliveries_.next(webhook); delivery && !is_held) return delivery;
    lock.lock();
    const auto has_news = [&] { return ends_ != seen; };
    is_held ? ended_.wait_for(lock, stop, asked, has_news) : ended_.wait(lock, stop, has_news);
  }
  return std::nullopt;
}

void Webhooks::settle(const std::string& webhook, const Delivery& delivery, const PostResult& result) {
  metrics_.count_deliveries(webhook, result.verdict == PostResult::kDelivered ? "delivered" : "failed", 1);
  if (result.verdict == PostResult::kTryAgain) {
    const RetrySeconds asked = std::min(result.retry_after, kLongestRetryAfter);
    return deliveries_.count_try(delivery, asked > RetrySeconds::zero() ? time_after(asked) : DeliveryStore::Time());
  }
  deliveries_.remove(delivery);
  if (result.verdict == PostResult::kRefused) report_abandoned(webhook, delivery.job.id(), result.problem);
}

void Webhooks::abandon_old(const std::string& webhook, const std::string& problem) {
  for (const std::string& job_id : deliveries_.remove_older(webhook, time_after(-options_.lifetime))) {
    report_abandoned(webhook, job_id, problem);
  }
}

void Webhooks::report_abandoned(const std::string& webhook, const std::string& job_id, const std::string& why) {
  metrics_.count_deliveries(webhook, "abandoned", 1);
  const std::string warning = fmt::format("gave up telling the webhook {} of its end: {}", webhook, why);
  try {
    warn_(job_id, warning);
  } catch (const std::exception& error) {
    log_warning("job {}: that warning could not be stored: {}", job_id, error.what());
  }
}

void Webhooks::sleep_for(std::chrono::duration<double> time, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, stop, time, [] { return false; });
}

}  // namespace traind
