#include "server/scheduler/turn_order.h"

#include <algorithm>

namespace traind {
namespace {

QueueLane lane_of(const QueueEntry& entry) { return {entry.priority, entry.owner, entry.gpu_model}; }

}  // namespace

void TurnOrder::restore(const StoredTurns& turns) {
  entries_.clear();
  latest_by_lane_ = turns.latest_by_lane;
  latest_ = turns.latest;
}

void TurnOrder::push(QueueEntry entry) {
  remove(entry.id);
  entries_.clear();
  Waiting& job = jobs_[entry.id];
  Level& level = levels_[entry.priority];
  job.place = entry.turn > 0 ? level.with_turns.emplace(entry.turn, &job)
                             : level.lanes[lane_of(entry)].emplace(entry.sequence, &job);
  job.entry = std::move(entry);
}

void TurnOrder::remove(const std::string& id) {
  const auto job = jobs_.find(id);
  if (job == jobs_.end()) return;
  entries_.clear();
  const QueueEntry& entry = job->second.entry;
  Level& level = levels_.at(entry.priority);
  if (entry.turn > 0) {
    level.with_turns.erase(job->second.place);
  } else {
    const auto lane = level.lanes.find(lane_of(entry));
    lane->second.erase(job->second.place);
    if (lane->second.empty()) level.lanes.erase(lane);
  }
  if (level.with_turns.empty() && level.lanes.empty()) levels_.erase(entry.priority);
  jobs_.erase(job);
}

std::optional<GivenTurn> TurnOrder::give_turn(const std::string& id) {
  const Waiting& job = jobs_.at(id);
  if (job.entry.turn > 0) return std::nullopt;
  GivenTurn turn{.number = ++latest_, .job_id = id, .lane = lane_of(job.entry)};
  turn.is_lanes_turn = job.place == levels_.at(job.entry.priority).lanes.at(turn.lane).begin();
  if (turn.is_lanes_turn) latest_by_lane_[turn.lane] = turn.number;
  QueueEntry entry = job.entry;
  entry.turn = turn.number;
  push(std::move(entry));
  return turn;
}

const QueueEntry* TurnOrder::find(const std::string& id) const {
  const auto job = jobs_.find(id);
  return job == jobs_.end() ? nullptr : &job->second.entry;
}

int TurnOrder::position(const std::string& id) const {
  const auto job = jobs_.find(id);
  if (job == jobs_.end()) return 0;
  entries();
  return job->second.position;
}

const std::vector<const QueueEntry*>& TurnOrder::entries() const {
  if (entries_.empty()) {
    for (const auto& [priority, level] : levels_) append(level);
  }
  return entries_;
}

void TurnOrder::append(const Level& level) const {
  for (const auto& [turn, job] : level.with_turns) append(*job);
  struct Rest {
    int64_t latest_turn;
    Line::const_iterator next;
    Line::const_iterator end;
  };
  std::vector<Rest> lanes;
  for (const auto& [lane, line] : level.lanes) {
    const auto latest = latest_by_lane_.find(lane);
    lanes.push_back({latest == latest_by_lane_.end() ? 0 : latest->second, line.begin(), line.end()});
  }
  std::ranges::stable_sort(lanes, {}, [](const Rest& lane) { return std::pair(lane.latest_turn, lane.next->first); });
  while (!lanes.empty()) {
    for (Rest& lane : lanes) append(*(lane.next++)->second);
    std::erase_if(lanes, [](const Rest& lane) { return lane.next == lane.end; });
  }
}

void TurnOrder::append(const Waiting& job) const {
  entries_.push_back(&job.entry);
  job.position = static_cast<int>(entries_.size());
}

}  // namespace traind
