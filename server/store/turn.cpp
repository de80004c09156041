#include "server/store/turn.h"

#include <algorithm>

#include "server/store/statement.h"
#include "server/store/store.h"

namespace traind {

void save_turns(Store& store, std::span<const GivenTurn> turns) {
  store.write(Store::Urgency::kRoutine, [&](SQLite::Database& database) {
    Statement give(database, "INSERT OR REPLACE INTO job_turns VALUES (?, ?)");
    Statement charge(database, "INSERT OR REPLACE INTO lane_turns VALUES (?, ?, ?, ?)");
    for (const GivenTurn& turn : turns) {
      give.run(turn.job_id, turn.number);
      if (turn.is_lanes_turn) charge.run(turn.lane.priority, turn.lane.owner, turn.lane.gpu_model, turn.number);
    }
  });
}

StoredTurns load_turns(const Store& store) {
  StoredTurns turns;
  store.read([&](SQLite::Database& database) {
    for (Statement rows(database, "SELECT job_id, turn FROM job_turns"); rows.next();) {
      turns.by_job[rows[0].getString()] = rows[1].getInt64();
      turns.latest = std::max(turns.latest, rows[1].getInt64());
    }
    for (Statement rows(database, "SELECT priority, owner, gpu_model, turn FROM lane_turns"); rows.next();) {
      turns.latest_by_lane[{rows[0].getInt(), rows[1].getString(), rows[2].getString()}] = rows[3].getInt64();
      turns.latest = std::max(turns.latest, rows[3].getInt64());
    }
  });
  return turns;
}

}  // namespace traind
