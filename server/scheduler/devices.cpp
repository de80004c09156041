#include "server/scheduler/devices.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "server/launcher/process.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Inside a container the group's own folder is mounted as the top one, so every level on the way is read.
int64_t tightest_limit(fs::path folder, const fs::path& group, const char* file, int64_t limit) {
  for (const fs::path& level : "." / group.relative_path()) {
    folder /= level;
    if (int64_t bytes = 0; std::ifstream(folder / file) >> bytes) limit = std::min(limit, bytes);  // Or "max".
  }
  return limit;
}

// The names in order: cpu alone, or cpu:0 to cpu:N.
std::vector<std::string> cpu_names(const std::vector<std::string>& names) {
  if (names.empty() || names == std::vector<std::string>{"cpu"}) return {"cpu"};
  std::vector<std::string> expected;
  for (const std::string& name : names) {
    if (name.starts_with("cuda") || name.starts_with("hip")) {
      fail(ErrorCode::kUnimplemented, "--devices {}: GPUs are not supported yet; use cpu", name);
    }
    expected.push_back(fmt::format("cpu:{}", expected.size()));
  }
  if (!std::ranges::is_permutation(names, expected)) {
    refuse("--devices {}: give cpu, or cpu:0,cpu:1 and so on to split the cores", fmt::join(names, ","));
  }
  return expected;
}

}  // namespace

int64_t host_memory_bytes(const fs::path& root) {
  int64_t bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
    if (controllers.empty()) bytes = tightest_limit(root / "sys/fs/cgroup", group, "memory.max", bytes);
    if (controllers == "memory") {
      bytes = tightest_limit(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes", bytes);
    }
  }
  return bytes;
}

std::vector<v1::Device> find_devices(const std::vector<std::string>& names, int64_t memory_cap) {
  const std::vector<std::string> cpus = cpu_names(names);
  const std::vector<int> cores = allowed_cores();
  if (cpus.size() > cores.size()) {
    refuse("--devices asks for {} CPU devices, and there are only {} cores to split", cpus.size(), cores.size());
  }

  const int64_t capacity = std::min(host_memory_bytes() / std::ssize(cpus), memory_cap);
  std::vector<v1::Device> devices;
  auto next_core = cores.begin();
  for (const std::string& name : cpus) {
    const size_t count = cores.size() / cpus.size() + (devices.size() < cores.size() % cpus.size() ? 1 : 0);
    v1::Device& device = devices.emplace_back();
    device.set_name(name);
    device.set_description(fmt::format("{} CPU core{}", count, count == 1 ? "" : "s"));
    device.set_capacity_bytes(capacity);
    for (size_t i = 0; i < count; ++i) device.add_cores(*next_core++);
  }
  return devices;
}

}  // namespace traind
