#pragma once

// The tightest limits on this process's cgroup and its ancestors, in version 1 or 2. /proc and /sys are looked for
// under `root`.

#include <cstdint>
#include <filesystem>
#include <optional>

namespace traind {

// The processor time that it may use, in cores, rounded up.
std::optional<int> cgroup_cores(const std::filesystem::path& root = "/");

// The memory past which it is killed or throttled. Version 1 gives a huge number where there is no limit.
std::optional<int64_t> cgroup_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace traind
