#include "server/store/events.h"

#include <vector>

#include "server/store/statement.h"

namespace traind {

void store_events(Store& store, std::span<const EventRecord> records, int kept) {
  store.write(Store::Urgency::kRoutine, [&](SQLite::Database& database) {
    Statement add(database, "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)");
    for (const auto& [event, job_owner] : records) {
      add.run(event.actor(), event.action(), int{event.refused()}, event.job(), job_owner, event);
    }
    const v1::Event& last = records.back().event;
    Statement(database,
              "DELETE FROM events WHERE sequence IN (SELECT sequence FROM events WHERE actor = ? AND action = ? AND "
              "refused = ? ORDER BY sequence DESC LIMIT -1 OFFSET ?)")
        .run(last.actor(), last.action(), int{last.refused()}, kept);
  });
}

v1::ListEventsResponse stored_events(const Store& store, const v1::ListEventsRequest& filter, const std::string& reader,
                                     int64_t before, int limit) {
  std::string sql = "SELECT sequence, event FROM events WHERE sequence < ?";
  std::vector<std::string> values;
  const auto require = [&](const char* condition, const std::string& value) {
    if (value.empty()) return;
    sql += condition;
    values.push_back(value);
  };
  require(" AND job_id = ?", filter.job());
  require(" AND +actor = ?", filter.actor());  // Its index has another order, so SQLite would sort all of its rows.
  require(" AND ? IN (actor, job_owner)", reader);
  v1::ListEventsResponse page;
  store.read([&](SQLite::Database& database) {
    Statement rows(database, sql + " ORDER BY sequence DESC", before);
    for (const std::string& value : values) rows.bind(value);
    for (; rows.next(); before = rows[0].getInt64()) {
      if (page.events_size() == limit) return page.set_next_page_token(std::to_string(before));
      *page.add_events() = rows.message<v1::Event>(1);
    }
  });
  return page;
}

}  // namespace traind
