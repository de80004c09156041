#include "server/store/deliveries.h"

#include <set>

#include "server/store/statement.h"
#include "server/strings.h"

namespace traind {
namespace {

constexpr size_t kDeliveryIdLength = 20;

int64_t seconds_of(DeliveryStore::Time time) { return time.time_since_epoch().count(); }

}  // namespace

void queue_deliveries(SQLite::Database& database, const v1::Job& job) {
  const std::set<std::string> webhooks(job.spec().notify().begin(), job.spec().notify().end());
  if (webhooks.empty()) return;
  // A running job is written when it is cancelled, and again once its worker has gone.
  if (Statement(database, "SELECT 1 FROM jobs WHERE id = ? AND state = ?", job.id(), int{job.state()}).next()) return;
  Statement add(database, "INSERT INTO deliveries (id, webhook, job_id, job) VALUES (?, ?, ?, ?)");
  for (const std::string& webhook : webhooks) add.run(random_name(kDeliveryIdLength), webhook, job.id(), job);
}

std::optional<Delivery> DeliveryStore::next(const std::string& webhook) const {
  std::optional<Delivery> found;
  store_.read([&](SQLite::Database& database) {
    Statement row(database, "SELECT sequence, id, job FROM deliveries WHERE webhook = ? ORDER BY tries, sequence",
                  webhook);
    if (row.next()) found = {row[0].getInt64(), row[1].getString(), row.message<v1::Job>(2)};
  });
  return found;
}

int64_t DeliveryStore::number(const std::string& sql, const std::string& webhook) const {
  int64_t found = 0;
  store_.read([&](SQLite::Database& database) {
    if (Statement row(database, sql, webhook); row.next()) found = row[0].getInt64();
  });
  return found;
}

DeliveryStore::Time DeliveryStore::not_before(const std::string& webhook) const {
  return Time(std::chrono::seconds(number("SELECT max(not_before) FROM deliveries WHERE webhook = ?", webhook)));
}

int64_t DeliveryStore::count(const std::string& webhook) const {
  return number("SELECT count(*) FROM deliveries WHERE webhook = ?", webhook);
}

std::vector<std::string> DeliveryStore::webhooks() const {
  std::vector<std::string> names;
  store_.read([&](SQLite::Database& database) {
    for (Statement rows(database, "SELECT DISTINCT webhook FROM deliveries"); rows.next();) {
      names.push_back(rows[0].getString());
    }
  });
  return names;
}

void DeliveryStore::count_try(const Delivery& delivery, Time not_before) {
  store_.write(Store::Urgency::kRoutine, [&](SQLite::Database& database) {
    Statement(database, "UPDATE deliveries SET tries = tries + 1, not_before = ? WHERE sequence = ?")
        .run(seconds_of(not_before), delivery.sequence);
  });
}

void DeliveryStore::remove(const Delivery& delivery) {
  store_.write(Store::Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database, "DELETE FROM deliveries WHERE sequence = ?").run(delivery.sequence);
  });
}

std::vector<std::string> DeliveryStore::remove_older(const std::string& webhook, Time time) {
  std::vector<std::string> job_ids;
  store_.write(Store::Urgency::kRoutine, [&](SQLite::Database& database) {
    Statement rows(database, "DELETE FROM deliveries WHERE webhook = ? AND queue_time < ? RETURNING job_id", webhook,
                   seconds_of(time));
    while (rows.next()) job_ids.push_back(rows[0].getString());
  });
  return job_ids;
}

}  // namespace traind
