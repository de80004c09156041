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

// The waiting jobs and the ledger of each device's bytes and the host's. It decides who runs where, and starts nothing.
// Jobs go by priority, then age. One that must wait claims its devices, so that smaller jobs behind it cannot starve
// it, and all of them if it lacks host memory. A job gets all its devices at once, or none. Not thread-safe.
class Queue {
 public:
  struct Entry {
    std::string id;
    int32_t priority = 0;
    int64_t sequence = 0;
    int64_t bytes = 0;
    int64_t host_bytes = 0;
    std::string gpu_model;  // It runs only on that model or, if this is empty, on a CPU.
    int64_t min_bytes =
        0;  // If it is set, the job makes do with a device that has this much, should none have `bytes`.
    // The bytes are each rank's.
    int devices = 1;
    int nodes = 1;
  };

  // What an evaluation, a prediction or a profile holds for a short while. It takes none of the device's job slots.
  struct Loan {
    std::string device;
    int64_t bytes = 0;
    int64_t host_bytes = 0;
  };

  struct Placement {
    std::string id;
    std::vector<v1::Device> devices;  // By rank.
    int64_t bytes = 0;
  };

  // The jobs that are in Slurm's hands at a time. Those behind them keep their order here.
  static constexpr size_t kMostClusterJobs = 64;
  static constexpr int64_t kMostBeyondCap = 256 << 20;

  // With `uses_cluster`, jobs reserve nothing here: Slurm finds them devices like these.
  Queue(std::vector<v1::Device> devices, int jobs_per_device, int64_t host_bytes = 0, bool uses_cluster = false)
      : devices_(std::move(devices)),
        jobs_per_device_(jobs_per_device),
        host_bytes_(host_bytes),
        uses_cluster_(uses_cluster) {}

  // What this daemon lacks for the job's ranks, if anything, to follow "it needs".
  std::optional<std::string> missing_for_ranks(const Entry& entry) const;

  void push(Entry entry);
  // Takes the next job that can start off the queue, and reserves its bytes until remove().
  std::optional<Placement> place_next();
  // Forgets a job, whether it waits or holds a reservation.
  void remove(const std::string& id);

  // Reserves the loan if it fits now, and otherwise says why not. Throws if it never could.
  std::optional<std::string> lend(const Loan& loan);
  // Reserves host memory for a worker that plans for `device`, if there is room now. A CPU lends its own. So that jobs
  // can queue for a CPU that is full, what --device-memory leaves of the machine is lent too, up to kMostBeyondCap.
  std::optional<Loan> lend_for_planning(const std::string& device, int64_t bytes);
  // What that would lend if nothing else ran.
  int64_t most_for_planning(const std::string& device) const;
  void take_back(const Loan& loan);
  bool has_loans() const { return loans_ > 0; }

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
  // The host memory that is no part of a device, and may be lent for planning.
  int64_t spare_host_bytes() const;
  void record(const Loan& loan);
  bool fits_now(const Entry& entry, const v1::Device& device) const;
  // Of the devices that are not claimed and could ever hold the job, those where it can start soonest, in their
  // order. Empty if there are too few.
  std::vector<size_t> choose_devices(const Entry& entry, const std::vector<bool>& claimed) const;
  // Both take the job off the queue.
  Placement reserve(std::vector<Entry>::iterator entry, const std::vector<size_t>& chosen);
  std::optional<Placement> hand_to_cluster();

  std::vector<v1::Device> devices_;
  int jobs_per_device_;
  int64_t host_bytes_;
  bool uses_cluster_;
  std::vector<Entry> waiting_;  // In the order of their turns.
  std::map<std::string, Entry> reservations_;
  int loans_ = 0;
  int64_t lent_host_bytes_ = 0;
  // Worked out when first asked for, and dropped whenever `waiting_` changes.
  mutable std::unordered_map<std::string_view, Standing> standings_;
};

}  // namespace traind
