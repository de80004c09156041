#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// What the queue knows of a job.
struct QueueEntry {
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
  std::string owner;
  bool is_preemptible = true;
  // The number of the turn that the job holds, or 0. See TurnOrder.
  int64_t turn = 0;
  // The devices that the job has trained on. A CPU's sums depend on its number of cores, so where the CPU devices
  // differ in that, the job goes back to these.
  std::vector<std::string> home;

  int64_t all_host_bytes() const { return host_bytes * devices; }
};

QueueEntry queue_entry(const v1::Job& job, int64_t sequence, int64_t turn);

}  // namespace traind
