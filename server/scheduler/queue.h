#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// The waiting jobs and the ledger of each device's bytes and the host's. It decides who runs where, and starts nothing.
// Jobs go by priority, then age. One that must wait claims a device, so that smaller jobs behind it cannot starve it,
// and all of them if it lacks host memory. Not thread-safe.
class Queue {
 public:
  struct Entry {
    std::string id;
    int32_t priority = 0;
    int64_t sequence = 0;
    int64_t bytes = 0;
    int64_t host_bytes = 0;
    std::string gpu_model;  // It runs only on that model or, if this is empty, on a CPU.
  };

  struct Placement {
    std::string id;
    v1::Device device;
  };

  Queue(std::vector<v1::Device> devices, int jobs_per_device, int64_t host_bytes = 0)
      : devices_(std::move(devices)), jobs_per_device_(jobs_per_device), host_bytes_(host_bytes) {}

  void push(Entry entry);
  // Takes the next job that can start off the queue, and reserves its bytes until remove().
  std::optional<Placement> place_next();
  // Forgets a job, whether it waits or holds a reservation.
  void remove(const std::string& id);

  // What a waiting job waits for.
  std::string reason(const std::string& id) const;
  size_t waiting() const { return waiting_.size(); }
  const std::vector<v1::Device>& devices() const { return devices_; }

 private:
  // Why no device here could ever run the job, if none could.
  std::optional<std::string> obstacle(const Entry& entry) const;
  int64_t free_host_bytes() const;
  bool fits_now(const Entry& entry, const v1::Device& device) const;
  // Of the devices that are not claimed and could ever hold the job, the one where it can start soonest.
  std::optional<size_t> choose_device(const Entry& entry, const std::vector<bool>& claimed) const;

  std::vector<v1::Device> devices_;
  int jobs_per_device_;
  int64_t host_bytes_;
  std::vector<Entry> waiting_;  // In the order of their turns.
  std::map<std::string, Entry> reservations_;
};

}  // namespace traind
