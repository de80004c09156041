#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "server/store/store.h"

namespace traind {

// A message that tells one webhook of one job's end.
struct Delivery {
  int64_t sequence = 0;
  // Random, and the same at every try.
  std::string id;
  // As it was when it ended. The job itself may have been resumed or deleted since.
  v1::Job job;
};

// Queues a message for each webhook in the job's `notify`, unless the stored job has ended in this way already. It is
// called inside the transaction that ends the job, before the job is written.
void queue_deliveries(SQLite::Database& database, const v1::Job& job);

// The messages that wait, by their webhook's name. No URL is stored. Thread-safe.
class DeliveryStore {
 public:
  using Time = std::chrono::sys_seconds;

  explicit DeliveryStore(Store& store) : store_(store) {}

  // The oldest of those with the fewest tries, so that a message which always fails holds up no other.
  std::optional<Delivery> next(const std::string& webhook) const;
  // Until when the receiver has asked to be left alone.
  Time not_before(const std::string& webhook) const;
  int64_t count(const std::string& webhook) const;
  std::vector<std::string> webhooks() const;

  void count_try(const Delivery& delivery, Time not_before);
  void remove(const Delivery& delivery);
  // Removes the messages that were queued before `time`, and returns their jobs' ids.
  std::vector<std::string> remove_older(const std::string& webhook, Time time);

 private:
  int64_t number(const std::string& sql, const std::string& webhook) const;

  Store& store_;
};

}  // namespace traind
