#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "server/metrics/metrics.h"
#include "server/store/deliveries.h"
#include "server/webhooks/post.h"
#include "server/webhooks/urls.h"

namespace traind {

// Delivers the messages that the store queues as jobs end, each at least once. Every webhook has a thread of its own,
// which sends one message at a time. The destructor breaks off what is being sent, and leaves it to the next daemon.
class Webhooks {
 public:
  struct Options {
    WebhookUrls urls;
    // The wait after a failure doubles from the first to the longest.
    std::chrono::milliseconds first_wait = std::chrono::seconds(1);
    std::chrono::milliseconds longest_wait = std::chrono::minutes(1);
    // A message is abandoned at this age, but only once this daemon has seen its webhook fail for `least_failing`.
    std::chrono::seconds lifetime = std::chrono::hours(24);
    std::chrono::milliseconds least_failing = std::chrono::minutes(10);
  };

  // Adds a warning to a job. It may throw.
  using Warn = std::function<void(const std::string& job_id, const std::string& warning)>;

  Webhooks(Store& store, Metrics& metrics, Options options, Warn warn)
      : deliveries_(store), metrics_(metrics), options_(std::move(options)), warn_(std::move(warn)) {}

  void start();
  // Abandons the messages for webhooks that this daemon lacks once they have had their lifetime, and logs the others.
  void review_unknown();
  // To be called once the job's end has been committed. Thread-safe, and it does not block.
  void note_end(const v1::Job& job);

 private:
  void serve(const std::string& webhook, const std::stop_token& stop);
  // Returns nothing once `stop` is requested.
  std::optional<Delivery> await_delivery(const std::string& webhook, const std::stop_token& stop);
  // Records the result of a try.
  void settle(const std::string& webhook, const Delivery& delivery, const PostResult& result);
  void abandon_old(const std::string& webhook, const std::string& problem);
  void report_abandoned(const std::string& webhook, const std::string& job_id, const std::string& why);
  void sleep_for(std::chrono::duration<double> time, const std::stop_token& stop);

  DeliveryStore deliveries_;
  Metrics& metrics_;
  const Options options_;
  const Warn warn_;

  std::mutex mutex_;
  std::condition_variable_any ended_;
  uint64_t ends_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace traind
