#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

namespace traind {
namespace {

namespace fs = std::filesystem;

// In a container, the top folder may be an inner group, so `group` starts with levels that are not there.
fs::path visible_part(const fs::path& top, const fs::path& group) {
  for (auto first = group.begin(); first != group.end(); ++first) {
    fs::path part;
    for (auto level = first; level != group.end(); ++level) part /= *level;
    if (std::error_code absent; fs::is_directory(top / part, absent)) return part;
  }
  return {};
}

// The folders of this process's group and its ancestors, in each hierarchy that may have the controller.
std::vector<fs::path> folders_of(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;  // Empty in version 2.
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    // Controllers that share a hierarchy, as in "cpu,cpuacct", each have a link to it.
    for (const std::string& name : {controllers, controllers.empty() ? "" : controller}) {
      fs::path folder = root / "sys/fs/cgroup" / name;
      folders.push_back(folder);
      for (const fs::path& level : visible_part(folder, fs::path(group).relative_path())) {
        folders.push_back(folder /= level);
      }
    }
  }
  return folders;
}

template <typename Number>
void tighten(std::optional<Number>& limit, Number value) {
  limit = std::min(limit.value_or(value), value);
}

}  // namespace

std::optional<int> cgroup_cores(const fs::path& root) {
  std::optional<int> cores;
  for (const fs::path& folder : folders_of(root, "cpu")) {
    int64_t quota = 0;  // Without one, version 2 has "max" and version 1 has -1.
    int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    constexpr int64_t kMostCores = 1 << 20;
    if (quota > 0 && period > 0) tighten(cores, static_cast<int>(std::min((quota - 1) / period + 1, kMostCores)));
  }
  return cores;
}

std::optional<int64_t> cgroup_memory_bytes(const fs::path& root) {
  std::optional<int64_t> limit;
  for (const fs::path& folder : folders_of(root, "memory")) {
    for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (int64_t bytes = 0; std::ifstream(folder / file) >> bytes) tighten(limit, bytes);  // Or "max".
    }
  }
  return limit;
}

}  // namespace traind
