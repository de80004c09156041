#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "server/launcher/launcher.h"

namespace traind {

// Lists the GPUs of these platforms.
using Prober = std::function<internal::Probe(const internal::ProbeTask&)>;

// Has a worker do it, so that no GPU library is loaded here. If it dies or overruns, that is each platform's absence.
internal::Probe probe_in_worker(Launcher& launcher, const internal::ProbeTask& task, std::chrono::milliseconds timeout);

struct FoundDevices {
  // All CPUs, of which the first has the most cores, or all GPUs.
  std::vector<v1::Device> devices;
  // For the log: why these.
  std::vector<std::string> notes;
};

// The devices that `names` ask for, as --devices gives them; no names choose every GPU, else the CPU. None has more
// capacity than `memory_cap`. Refuses a device that is not there.
FoundDevices find_devices(const std::vector<std::string>& names, int64_t memory_cap, const Prober& probe);

// The machine's memory, or the tightest limit on this process's cgroup (v1 or v2) and its ancestors if that is less.
// /proc and /sys are looked for under `root`.
int64_t host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace traind
