#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "server/launcher/launcher.h"

namespace traind {

// Lists the GPUs of these platforms.
using Prober = std::function<internal::Probe(const internal::ProbeTask&)>;

// Has a worker do it, so that no GPU library is loaded here. If it dies or overruns, or `is_stopping` turns true, that
// is each platform's absence. This returns even if the worker is stuck in a driver, where no signal ends it.
internal::Probe probe_in_worker(const std::filesystem::path& worker_program, const internal::ProbeTask& task,
                                std::chrono::milliseconds timeout, const std::function<bool()>& is_stopping);

struct DeviceRequest {
  // As --devices gives them. None chooses every GPU, else the CPU.
  std::vector<std::string> names;
  // No device gets more capacity.
  int64_t memory_cap = std::numeric_limits<int64_t>::max();
  // As in v1::Gpu.
  std::vector<std::string> disabled;
  std::optional<int64_t> reserve_bytes;
  // As in internal::Folders.
  std::filesystem::path cache;
  // Where the drivers' device files lie.
  std::filesystem::path device_files = "/dev";
};

struct FoundDevices {
  // All CPUs, of which the first has the most cores, or all GPUs.
  std::vector<v1::Device> devices;
  // For the log: why these.
  std::vector<std::string> notes;
};

// Refuses a device that is not there.
FoundDevices find_devices(const DeviceRequest& request, const Prober& probe);

// Writes the notes to the log, and then each device with its driver, libraries and warnings.
void log_devices(const FoundDevices& found);

// The machine's memory, or the tightest limit on this process's cgroup (v1 or v2) and its ancestors if that is less.
// /proc and /sys are looked for under `root`.
int64_t host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace traind
