#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "server/scheduler/queue_entry.h"
#include "server/store/turn.h"

namespace traind {

// The waiting jobs, in the order in which they are to start. Higher priorities come first. Within a priority, the jobs
// that already hold a turn go by its number. Then the lanes take turns with their oldest jobs, beginning with the lane
// whose last turn is longest ago. Not thread-safe.
class TurnOrder {
 public:
  // Goes on from the turns that an earlier daemon gave.
  void restore(const StoredTurns& turns);

  void push(QueueEntry entry);
  void remove(const std::string& id);
  // Gives a waiting job the next turn, unless it holds one. From then on, no job of its priority can get ahead of it.
  std::optional<GivenTurn> give_turn(const std::string& id);

  // Null if the job does not wait.
  const QueueEntry* find(const std::string& id) const;
  // From 1, or 0 if the job does not wait.
  int position(const std::string& id) const;
  // Valid until the next change. The first call after a change takes linear time.
  const std::vector<const QueueEntry*>& entries() const;
  size_t size() const { return jobs_.size(); }

 private:
  struct Waiting;
  // By turn or by sequence.
  using Line = std::multimap<int64_t, const Waiting*>;
  struct Waiting {
    QueueEntry entry;
    Line::iterator place;
    mutable int position = 0;
  };
  struct Level {
    Line with_turns;
    std::map<QueueLane, Line> lanes;
  };

  void append(const Level& level) const;
  void append(const Waiting& job) const;

  std::unordered_map<std::string, Waiting> jobs_;
  std::map<int32_t, Level, std::greater<>> levels_;  // By priority. No level and no lane is empty.
  std::map<QueueLane, int64_t> latest_by_lane_;
  int64_t latest_ = 0;
  mutable std::vector<const QueueEntry*> entries_;  // Emptied by every change.
};

}  // namespace traind
