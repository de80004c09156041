#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// The waiting jobs, and the ledger of reserved memory on each device and on the host. It decides which job runs where,
// and starts nothing. Jobs go by priority, then age. A job that must wait claims its devices, or all devices if it
// lacks host memory, so that smaller jobs behind it cannot starve it. A job gets all its devices at once, or none. Not
// thread-safe.
class Queue {
 public:
  struct Entry {
    std::string id;
    int32_t priority = 0;
    int64_t sequence = 0;
    int64_t bytes = 0;
    int64_t host_bytes = 0;
    std::string gpu_model;  // The job runs only on this model or, if this is empty, on a CPU.
    // If this is set and no device has `bytes`, the job makes do with a device that has at least this much.
    int64_t min_bytes = 0;
    // Devices on each node. The amounts of memory above are for each rank.
    int devices = 1;
    int nodes = 1;
  };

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
  };

  // The most jobs that are submitted to Slurm at a time. The rest wait here, in order.
  static constexpr size_t kMostClusterJobs = 64;
  static constexpr int64_t kMostBeyondCap = 256 << 20;

  // With `uses_cluster`, jobs reserve nothing here: Slurm finds them devices like these.
  Queue(std::vector<v1::Device> devices, int jobs_per_device, int64_t host_bytes = 0, bool uses_cluster = false)
      : devices_(std::move(devices)),
        jobs_per_device_(jobs_per_device),
        host_bytes_(host_bytes),
        uses_cluster_(uses_cluster) {}

  // What this daemon lacks for the job's ranks, if anything, as text to follow "it needs".
  std::optional<std::string> missing_for_ranks(const Entry& entry) const;

  void push(Entry entry);
  // Takes the next job that can start off the queue, and reserves its bytes until remove().
  std::optional<Placement> place_next();
  // Forgets a waiting or running job, and frees its memory.
  void remove(const std::string& id);

  // Reserves the memory if it fits now, and otherwise returns why not. Throws if it exceeds the device's capacity.
  std::optional<std::string> try_reserve(const Reservation& reservation);
  // Reserves host memory for a planning worker, if there is room now. If `device` is a CPU, its free memory is used
  // first. So that jobs can be submitted while a CPU is full, up to kMostBeyondCap of the machine's memory beyond
  // --device-memory may be used too.
  std::optional<Reservation> reserve_for_planning(const std::string& device, int64_t bytes);
  // The most that reserve_for_planning() could give if nothing else ran.
  int64_t most_for_planning(const std::string& device) const;
  void release(const Reservation& reservation);
  bool has_reservations() const { return reservation_count_ > 0; }

  bool is_waiting(const std::string& id) const { return standing(id).entry != nullptr; }
  // What a waiting job waits for.
  std::string reason(const std::string& id) const;
  // 1 for the next job to start. 0 for one that does not wait, or that nothing here could run.
  int position(const std::string& id) const;
  size_t waiting() const { return waiting_.size(); }
  const std::vector<v1::Device>& devices() const { return devices_; }

 private:
  struct Standing {
    const Entry* entry = nullptr;
    int position = 0;
  };

  Standing standing(const std::string& id) const;
  // The most that each rank of the job could have, if there are devices of its model.
  std::optional<int64_t> most_capacity(const Entry& entry) const;
  // Why no device here could ever run the job, if none could.
  std::optional<std::string> obstacle(const Entry& entry) const;
  int64_t free_host_bytes() const;
  // The host memory that belongs to no device, and may be reserved for planning.
  int64_t spare_host_bytes() const;
  void record(const Reservation& reservation);
  bool fits_now(const Entry& entry, const v1::Device& device) const;
  // Of the devices that are not claimed and could ever hold the job, those where it can start soonest, in their
  // order. Empty if there are too few.
  std::vector<size_t> choose_devices(const Entry& entry, const std::vector<bool>& claimed) const;
  // reserve() and hand_to_cluster() take the job off the queue.
  Placement reserve(std::vector<Entry>::iterator entry, const std::vector<size_t>& chosen);
  std::optional<Placement> hand_to_cluster();

  std::vector<v1::Device> devices_;
  int jobs_per_device_;
  int64_t host_bytes_;
  bool uses_cluster_;
  std::vector<Entry> waiting_;           // By priority, then age.
  std::map<std::string, Entry> placed_;  // The jobs that have left the queue to run, by id.
  int reservation_count_ = 0;
  int64_t reserved_host_bytes_ = 0;
  // Worked out when first asked for, and dropped whenever `waiting_` changes.
  mutable std::unordered_map<std::string_view, Standing> standings_;
};

}  // namespace traind
