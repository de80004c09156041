#include "server/store/accounts.h"

#include "server/store/statement.h"

namespace traind {
namespace {

// A job that is marked as deleted has a negative state.
int32_t count_jobs(SQLite::Database& database, const std::string& owner) {
  Statement count(database, "SELECT count(*) FROM jobs WHERE owner = ? AND state >= 0", owner);
  count.next();
  return count[0].getInt();
}

}  // namespace

std::vector<TokenRecord> stored_tokens(const Store& store) {
  std::vector<TokenRecord> records;
  store.read([&](SQLite::Database& database) {
    Statement rows(database, "SELECT token, sha256 FROM tokens ORDER BY name");
    while (rows.next()) {
      v1::Token& token = records.emplace_back(TokenRecord{rows.message<v1::Token>(0), rows[1].getString()}).token;
      token.set_jobs(count_jobs(database, token.name()));
    }
  });
  return records;
}

void store_token(Store& store, const TokenRecord& record) {
  store.write(Store::Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database, "INSERT OR REPLACE INTO tokens VALUES (?, ?, ?)")
        .run(record.token.name(), record.sha256, record.token);
  });
}

std::optional<std::string> owner_of(const Store& store, const std::string& job_id) {
  std::optional<std::string> owner;
  store.read([&](SQLite::Database& database) {
    Statement row(database, "SELECT owner FROM jobs WHERE id = ? AND state >= 0", job_id);
    if (row.next()) owner = row[0].getString();
  });
  return owner;
}

int32_t count_jobs_of(const Store& store, const std::string& owner) {
  int32_t count = 0;
  store.read([&](SQLite::Database& database) { count = count_jobs(database, owner); });
  return count;
}

QueuedJobs count_queued_jobs(const Store& store, const std::string& owner) {
  QueuedJobs queued;
  store.read([&](SQLite::Database& database) {
    Statement row(database, "SELECT total(owner = ?), count(*) FROM jobs WHERE state = ?", owner,
                  int{v1::JOB_STATE_QUEUED});
    row.next();
    queued = {.own = row[0].getUInt(), .all = row[1].getUInt()};
  });
  return queued;
}

}  // namespace traind
