#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/scheduler/room.h"
#include "server/scheduler/turn_order.h"
#include "traind/v1/job.pb.h"

namespace traind {

// The waiting jobs, and the ledger of reserved memory on each device and on the host. It decides which job runs where
// and which is preempted, and starts and stops nothing. Jobs go in the order of TurnOrder, and each gets all its
// devices at once, or none. A job that does not fit is promised room if stopping jobs of lower priority makes that, and
// only a job of higher priority can take a promise away. Otherwise it claims its devices, or all devices if it lacks
// host memory, so that smaller jobs behind it cannot starve it. Not thread-safe.
class Queue {
 public:
  using Entry = QueueEntry;

  // Memory that a query or a planning worker holds for a short while. It takes none of the device's job slots.
  struct Reservation {
    std::string device;
    int64_t bytes = 0;
    int64_t host_bytes = 0;
  };

  struct Placement {
    std::string id;
    std::vector<v1::Device> devices;  // By rank.
    int64_t bytes = 0;
    // The job keeps its place if it is pushed again with this turn.
    int64_t turn = 0;
  };

  struct Preemption {
    std::string victim;
    // The job that wants the room.
    std::string id;
    int32_t priority = 0;
  };

  // The most jobs that are submitted to Slurm at a time. The rest wait here, in order.
  static constexpr size_t kMostClusterJobs = 64;
  static constexpr int64_t kMostBeyondCap = 256 << 20;

  // With `uses_cluster`, jobs reserve nothing here: Slurm finds them devices like these. None is preempted.
  Queue(std::vector<v1::Device> devices, int jobs_per_device, int64_t host_bytes = 0, bool uses_cluster = false)
      : devices_(std::move(devices)),
        jobs_per_device_(jobs_per_device),
        host_bytes_(host_bytes),
        uses_cluster_(uses_cluster) {}

  // What this daemon lacks for the job's ranks, if anything, as text to follow "it needs".
  std::optional<std::string> missing_for_ranks(const Entry& entry) const;

  void restore(const StoredTurns& turns) { waiting_.restore(turns); }
  void push(Entry entry);
  // Takes the next job that can start off the queue, and reserves its bytes until remove().
  std::optional<Placement> place_next();
  // What place_next() has decided since the last call. The caller stops each victim, and removes it once it has gone.
  std::vector<Preemption> take_preemptions() { return std::exchange(preemptions_, {}); }
  std::vector<GivenTurn> take_turns() { return std::exchange(given_turns_, {}); }
  // For a running job. One that is pausing is the first choice of a victim, and a cancelled one's room can be promised.
  void set_pausing(const std::string& id, bool is_pausing) { placed_.at(id).is_pausing = is_pausing; }
  void set_cancelled(const std::string& id) { placed_.at(id).fate = Fate::kCancelled; }
  // Forgets a waiting or running job, and frees its memory.
  void remove(const std::string& id);

  // Reserves the memory if it fits now beside what jobs hold or are promised, and otherwise returns why not. Throws if
  // it exceeds the device's capacity.
  std::optional<std::string> try_reserve(const Reservation& reservation);
  // Reserves host memory for a planning worker, if there is room now. If `device` is a CPU, its free memory is used
  // first. So that jobs can be submitted while a CPU is full, up to kMostBeyondCap of the machine's memory beyond
  // --device-memory may be used too.
  std::optional<Reservation> reserve_for_planning(const std::string& device, int64_t bytes);
  // The most that reserve_for_planning() could give if nothing else ran.
  int64_t most_for_planning(const std::string& device) const;
  void release(const Reservation& reservation);
  bool has_reservations() const { return reservation_count_ > 0; }

  bool is_waiting(const std::string& id) const { return waiting_.find(id) != nullptr || obstacles_.contains(id); }
  // What a waiting job waits for.
  std::string reason(const std::string& id) const;
  // 1 for the next job to start. 0 for one that does not wait, or that nothing here could run.
  int position(const std::string& id) const { return waiting_.position(id); }
  size_t waiting() const { return waiting_.size() + obstacles_.size(); }
  const std::vector<v1::Device>& devices() const { return devices_; }

 private:
  enum class Fate { kStays, kPreempted, kCancelled };

  // A job that runs, or that has been promised its room.
  struct Holder {
    Entry entry;
    Holding holding;
    Fate fate = Fate::kStays;
    bool is_pausing = false;
  };

  // The first thing that can be done for a waiting job.
  struct Move {
    std::string id;
    std::vector<size_t> devices;
    // If this is not set, the job is promised the devices.
    bool starts = false;
    // Running jobs, and waiting ones that lose their promises.
    std::vector<std::string> victims;
    // The jobs ahead of it that have claimed devices which it could have used.
    std::vector<std::string> passed;
  };

  // The most that each rank of the job could have, if there are devices of its model.
  std::optional<int64_t> most_capacity(const Entry& entry) const;
  // Why no device here could ever run the job, if none could.
  std::optional<std::string> obstacle(const Entry& entry) const;
  // Whether the job must go back to Entry::home, and can.
  bool is_homebound(const Entry& entry) const;
  size_t index_of(const std::string& device) const;
  FreeRoom free_room() const;
  // The free room, less what has been promised.
  FreeRoom unpromised_room() const;
  // The host memory that belongs to no device, and may be reserved for planning.
  int64_t spare_host_bytes() const;
  void record(const Reservation& reservation);
  std::string reason_of_first(const Entry& entry) const;

  // These are in queue_moves.cpp.
  // Its usable devices are those that are not claimed, and could ever hold the job.
  RoomDemand demand_of(const Entry& entry, const std::vector<bool>& claimed) const;
  // The devices where the job can start soonest, in their order. It must have enough usable ones.
  static std::vector<size_t> choose_devices(const RoomDemand& demand, const FreeRoom& room);
  // A preempted job that has not stopped yet, and will then be ahead of this one. Null if there is none.
  const Entry* victim_ahead_of(const Entry& entry) const;
  std::optional<Move> next_move() const;
  std::optional<Move> start_as_promised(const Entry& entry, const RoomDemand& demand) const;
  std::optional<Move> make_room(const Entry& entry, const RoomDemand& demand, FreeRoom room) const;
  void promise(const Move& move);
  void give_turn(const std::string& id);
  // start() and hand_to_cluster() take the job off the queue.
  Placement start(const std::string& id, const std::vector<size_t>& chosen);
  std::optional<Placement> hand_to_cluster();

  std::vector<v1::Device> devices_;
  int jobs_per_device_;
  int64_t host_bytes_;
  bool uses_cluster_;
  TurnOrder waiting_;
  // The maps are by id. A job that has a promise is still in `waiting_`, and one that has an obstacle is not.
  std::map<std::string, std::string> obstacles_;
  std::map<std::string, Holder> promises_;
  std::map<std::string, Holder> placed_;
  std::vector<Preemption> preemptions_;
  std::vector<GivenTurn> given_turns_;
  int reservation_count_ = 0;
  int64_t reserved_host_bytes_ = 0;
};

}  // namespace traind
