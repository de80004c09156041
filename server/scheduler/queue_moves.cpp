// How the queue decides which job starts, which is promised room, and which is preempted for it.

#include <algorithm>
#include <limits>
#include <tuple>

#include "base/device_name.h"
#include "server/scheduler/queue.h"
#include "server/scheduler/victims.h"

namespace traind {
namespace {

// Lower than any job's.
constexpr int64_t kPriorityWhilePausing = int64_t{std::numeric_limits<int32_t>::min()} - 1;

bool could_run(const QueueEntry& entry, const v1::Device& device) {
  return device.gpu().model() == entry.gpu_model && entry.bytes <= device.capacity_bytes() &&
         (entry.home.empty() || std::ranges::count(entry.home, device.name()) > 0);
}

}  // namespace

std::optional<Queue::Placement> Queue::place_next() {
  if (uses_cluster_) return hand_to_cluster();
  while (const std::optional<Move> move = next_move()) {
    // Or this job would get ahead of them by coming back to the queue, as one does that has timed its steps.
    for (const std::string& id : move->passed) give_turn(id);
    give_turn(move->id);
    if (move->starts) return start(move->id, move->devices);
    promise(*move);
  }
  return std::nullopt;
}

RoomDemand Queue::demand_of(const Entry& entry, const std::vector<bool>& claimed) const {
  RoomDemand demand{.count = entry.devices, .bytes = entry.bytes, .host_bytes = entry.all_host_bytes()};
  for (size_t index = 0; index < devices_.size(); ++index) {
    if (!claimed[index] && could_run(entry, devices_[index])) demand.usable.push_back(index);
  }
  return demand;
}

std::vector<size_t> Queue::choose_devices(const RoomDemand& demand, const FreeRoom& room) {
  std::vector<size_t> best = demand.usable;
  std::ranges::stable_sort(best, std::greater{}, [&](size_t index) {
    return std::tuple(room.has_room_on(index, demand.bytes), room.devices[index].slots, room.devices[index].bytes);
  });
  best.resize(demand.count);
  std::ranges::sort(best);
  return best;
}

const Queue::Entry* Queue::victim_ahead_of(const Entry& entry) const {
  const auto place = [](const Entry& one) { return std::tuple(-int64_t{one.priority}, one.turn == 0, one.turn); };
  for (const auto& [id, job] : placed_) {
    const bool comes_back = job.fate == Fate::kPreempted && !job.is_pausing;
    if (comes_back && job.entry.gpu_model == entry.gpu_model && place(job.entry) < place(entry)) return &job.entry;
  }
  return nullptr;
}

std::optional<Queue::Move> Queue::next_move() const {
  const FreeRoom room = unpromised_room();
  std::vector<bool> claimed(devices_.size());
  std::vector<const Entry*> claimants;
  size_t promises_left = promises_.size();
  for (const Entry* entry : waiting_.entries()) {
    if (promises_left == 0 && std::ranges::count(claimed, false) == 0) break;
    const RoomDemand demand = demand_of(*entry, claimed);
    std::optional<Move> move;
    if (promises_left > 0 && promises_.contains(entry->id)) {
      --promises_left;
      move = start_as_promised(*entry, demand);
    } else if (std::ssize(demand.usable) < demand.count || victim_ahead_of(*entry) != nullptr) {
      continue;
    } else if (room.meets(demand)) {
      move = Move{.id = entry->id, .devices = choose_devices(demand, room), .starts = true};
    } else if (move = make_room(*entry, demand, room); !move) {
      if (room.has_devices_for(demand)) claimed.assign(claimed.size(), true);  // It lacks only host memory.
      for (const size_t index : choose_devices(demand, room)) claimed[index] = true;
      claimants.push_back(entry);
    }
    if (!move) continue;
    for (const Entry* ahead : claimants) {
      if (ahead->priority == entry->priority && ahead->gpu_model == entry->gpu_model) move->passed.push_back(ahead->id);
    }
    return move;
  }
  return std::nullopt;
}

// The promised devices are the job's whoever has claimed them since. It takes others if those come free sooner.
std::optional<Queue::Move> Queue::start_as_promised(const Entry& entry, const RoomDemand& demand) const {
  const Holding& promised = promises_.at(entry.id).holding;
  if (free_room().meets({promised.devices, demand.count, demand.bytes, demand.host_bytes})) {
    return Move{.id = entry.id, .devices = promised.devices, .starts = true};
  }
  FreeRoom room = unpromised_room();
  room.give_back(promised);
  if (!room.meets(demand)) return std::nullopt;
  return Move{.id = entry.id, .devices = choose_devices(demand, room), .starts = true};
}

// What queries hold counts as taken: they cannot be stopped, and may go on for an hour.
std::optional<Queue::Move> Queue::make_room(const Entry& entry, const RoomDemand& demand, FreeRoom room) const {
  std::vector<const Holder*> holders;
  std::vector<PossibleVictim> candidates;
  const auto consider = [&](const Holder& job) {
    if (job.entry.priority >= entry.priority) return;
    holders.push_back(&job);
    candidates.push_back({job.is_pausing ? kPriorityWhilePausing : job.entry.priority, job.entry.turn, job.holding});
  };
  for (const auto& [id, job] : placed_) {
    if (job.fate != Fate::kStays) {
      room.give_back(job.holding);
    } else if (job.entry.is_preemptible || job.is_pausing) {
      consider(job);
    }
  }
  for (const auto& [id, job] : promises_) consider(job);

  const std::optional<std::vector<size_t>> victims = choose_victims(demand, room, candidates);
  if (!victims) return std::nullopt;
  Move move{.id = entry.id};
  for (const size_t index : *victims) {
    room.give_back(holders[index]->holding);
    move.victims.push_back(holders[index]->entry.id);
  }
  move.devices = choose_devices(demand, room);
  return move;
}

void Queue::promise(const Move& move) {
  const Entry& entry = *waiting_.find(move.id);
  for (const std::string& victim : move.victims) {
    if (promises_.erase(victim) > 0) continue;
    placed_.at(victim).fate = Fate::kPreempted;
    preemptions_.push_back({victim, entry.id, entry.priority});
  }
  promises_[entry.id] = {entry, {move.devices, entry.bytes, entry.all_host_bytes()}};
}

void Queue::give_turn(const std::string& id) {
  if (std::optional<GivenTurn> turn = waiting_.give_turn(id)) given_turns_.push_back(std::move(*turn));
}

Queue::Placement Queue::start(const std::string& id, const std::vector<size_t>& chosen) {
  const Entry entry = *waiting_.find(id);
  Placement placement{id, {}, entry.bytes, entry.turn};
  for (const size_t index : chosen) {
    v1::Device& device = devices_[index];
    device.set_reserved_bytes(device.reserved_bytes() + entry.bytes);
    device.add_job_ids(id);
    placement.devices.push_back(device);
  }
  placed_[id] = {entry, {chosen, entry.bytes, entry.all_host_bytes()}};
  promises_.erase(id);
  waiting_.remove(id);
  return placement;
}

std::optional<Queue::Placement> Queue::hand_to_cluster() {
  if (placed_.size() >= kMostClusterJobs || waiting_.size() == 0) return std::nullopt;
  const Entry job = *waiting_.entries().front();
  give_turn(job.id);
  Placement placement = start(job.id, {});
  v1::Device device = *std::ranges::find_if(devices_, [&](const v1::Device& one) { return could_run(job, one); });
  const std::string platform = DeviceName::parse(device.name()).platform;
  for (int rank = 0; rank < job.devices * job.nodes; ++rank) {
    device.set_name(DeviceName{platform, rank % job.devices}.text());
    placement.devices.push_back(device);
  }
  return placement;
}

}  // namespace traind
