#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "traind/v1/job.pb.h"

namespace traind {

// The devices that `names` ask for, as --devices gives them; no names choose the default. None has more capacity
// than `memory_cap`, and the first has the most cores.
std::vector<v1::Device> find_devices(const std::vector<std::string>& names, int64_t memory_cap);

// The machine's memory, or the tightest limit on this process's cgroup (v1 or v2) and its ancestors if that is less.
// /proc and /sys are looked for under `root`.
int64_t host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace traind
