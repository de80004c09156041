#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// The waiting jobs and the ledger of each device's bytes. It decides who runs where, and starts nothing.
// Jobs go by priority, then age. One that must wait claims a device, so that smaller jobs behind it cannot starve it.
// Not thread-safe.
class Queue {
 public:
  struct Entry {
    std::string id;
    int32_t priority = 0;
    int64_t sequence = 0;
    int64_t bytes = 0;
  };

  struct Placement {
    std::string id;
    v1::Device device;
  };

  Queue(std::vector<v1::Device> devices, int jobs_per_device)
      : devices_(std::move(devices)), jobs_per_device_(jobs_per_device) {}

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
  bool fits_now(const Entry& entry, const v1::Device& device) const;
  // Of the devices that are not claimed and could ever hold the job, the one where it can start soonest.
  std::optional<size_t> choose_device(const Entry& entry, const std::vector<bool>& claimed) const;

  std::vector<v1::Device> devices_;
  int jobs_per_device_;
  std::vector<Entry> waiting_;  // In the order of their turns.
  std::map<std::string, int64_t> reservations_;
};

}  // namespace traind
