#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "server/launcher/launcher.h"

namespace traind {

// Lists the GPUs of the task's platforms.
using Prober = std::function<internal::Probe(const internal::ProbeTask&)>;

// Lists the GPUs in a worker, so that the daemon loads no GPU library. If the worker dies or times out, or
// `is_stopping` turns true, every platform is reported absent for that reason. This returns even if the worker is stuck
// in a driver, where no signal ends it.
internal::Probe probe_in_worker(const std::filesystem::path& worker_program, const internal::ProbeTask& task,
                                std::chrono::milliseconds timeout, const std::function<bool()>& is_stopping);

struct DeviceRequest {
  // The names in --devices. An empty list chooses every GPU or, without any, the CPU.
  std::vector<std::string> names;
  // The limit on each device's capacity, from --device-memory.
  int64_t memory_cap = std::numeric_limits<int64_t>::max();
  // From --gpu-disable and --gpu-reserve.
  std::vector<std::string> disabled;
  std::optional<int64_t> reserve_bytes;
  // The cache folder that all workers share.
  std::filesystem::path cache;
  // Where the drivers' device files lie.
  std::filesystem::path device_files = "/dev";
};

struct FoundDevices {
  // Either all are CPUs, and the first has the most cores, or all are GPUs.
  std::vector<v1::Device> devices;
  // Lines for the log that say why these devices were chosen.
  std::vector<std::string> notes;
};

// Refuses a device that is not there.
FoundDevices find_devices(const DeviceRequest& request, const Prober& probe);

// Writes the notes to the log, and then each device with its driver, libraries and warnings.
void log_devices(const FoundDevices& found);

// The memory for workers: the machine's or, if that is less, the cgroup's limit less room for the daemon and page
// cache. /proc and /sys are looked for under `root`.
int64_t host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace traind
