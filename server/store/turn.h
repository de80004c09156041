#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace traind {

class Store;

// One owner's waiting jobs of one priority, for one model of device.
struct QueueLane {
  int32_t priority = 0;
  std::string owner;
  std::string gpu_model;

  std::strong_ordering operator<=>(const QueueLane&) const = default;
};

// A turn in the queue that a job has been given. Turns are numbered from 1.
struct GivenTurn {
  int64_t number = 0;
  std::string job_id;
  QueueLane lane;
  // False if the job went past an older one of its lane, which is then still owed the lane's turn.
  bool is_lanes_turn = true;
};

struct StoredTurns {
  // A job holds its turn for as long as it is queued or running.
  std::map<std::string, int64_t> by_job;
  std::map<QueueLane, int64_t> latest_by_lane;
  int64_t latest = 0;
};

void save_turns(Store& store, std::span<const GivenTurn> turns);
StoredTurns load_turns(const Store& store);

}  // namespace traind
