#include "server/scheduler/devices.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "base/device_name.h"
#include "base/error.h"
#include "server/launcher/errand.h"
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
  if (names == std::vector<std::string>{"cpu"}) return names;
  std::vector<std::string> expected(names.size());
  for (size_t index = 0; index < names.size(); ++index) expected[index] = fmt::format("cpu:{}", index);
  if (!std::ranges::is_permutation(names, expected)) {
    refuse("--devices {}: give cpu, or cpu:0,cpu:1 and so on to split the cores", fmt::join(names, ","));
  }
  return expected;
}

std::vector<v1::Device> split_cpu(const std::vector<std::string>& names, int64_t memory_cap) {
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

void give_all_cores(v1::Device& device) {
  for (const int core : allowed_cores()) device.add_cores(core);
}

v1::Device ready_gpu(v1::Device device, int64_t memory_cap) {
  device.set_description(fmt::format("{} ({})", device.gpu().model(), device.gpu().architecture()));
  device.set_capacity_bytes(std::min(device.gpu().memory_bytes(), memory_cap));
  give_all_cores(device);
  return device;
}

std::vector<v1::Device> named_gpus(const std::vector<std::string>& names, int64_t memory_cap, const Prober& probe) {
  std::set<std::string> platforms;
  for (const std::string& name : names) platforms.insert(DeviceName::parse(name).platform);
  internal::ProbeTask task;
  task.mutable_platforms()->Assign(platforms.begin(), platforms.end());
  const internal::Probe found = probe(task);

  std::vector<v1::Device> devices;
  for (const std::string& name : names) {
    const DeviceName wanted = DeviceName::parse(name);
    if (found.absences().contains(wanted.platform)) {
      refuse("--devices {}: {}", name, found.absences().at(wanted.platform));
    }
    const auto device = std::ranges::find(found.devices(), wanted.text(), &v1::Device::name);
    if (device == found.devices().end()) {
      std::string others;
      for (const v1::Device& other : found.devices()) others += (others.empty() ? "" : ", ") + other.name();
      refuse("--devices {}: there is no such GPU; this machine has {}", name, others);
    }
    if (std::ranges::count(devices, wanted.text(), &v1::Device::name) > 0) refuse("--devices names {} twice", name);
    devices.push_back(ready_gpu(*device, memory_cap));
  }
  return devices;
}

FoundDevices default_devices(int64_t memory_cap, const Prober& probe) {
  internal::ProbeTask task;
  task.add_platforms("cuda");
  task.add_platforms("hip");
  const internal::Probe found = probe(task);
  FoundDevices result;
  for (const std::string& platform : task.platforms()) {
    if (!found.absences().contains(platform)) continue;
    result.notes.push_back(fmt::format("no {} device: {}", platform, found.absences().at(platform)));
  }
  for (const v1::Device& device : found.devices()) result.devices.push_back(ready_gpu(device, memory_cap));
  if (result.devices.empty()) result.devices = split_cpu({"cpu"}, memory_cap);
  result.notes.emplace_back(found.devices().empty() ? "using the CPU, because no GPU was found"
                                                    : "using every GPU found; --devices chooses others");
  return result;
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

internal::Probe probe_in_worker(Launcher& launcher, const internal::ProbeTask& task,
                                std::chrono::milliseconds timeout) {
  internal::DaemonMessage message;
  *message.mutable_probe() = task;
  v1::Device host;
  give_all_cores(host);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const auto check_time = [&] {
    if (std::chrono::steady_clock::now() <= deadline) return;
    fail(ErrorCode::kUnavailable, "the drivers did not answer in {:g} s",
         std::chrono::duration<double>(timeout).count());
  };
  try {
    return run_errand(launcher, std::move(message), host, "looked for GPUs", {check_time}).probe();
  } catch (const Error& error) {
    internal::Probe probe;
    for (const std::string& platform : task.platforms()) (*probe.mutable_absences())[platform] = error.what();
    return probe;
  }
}

FoundDevices find_devices(const std::vector<std::string>& names, int64_t memory_cap, const Prober& probe) {
  if (names.empty()) return default_devices(memory_cap, probe);
  const auto is_cpu = [](const std::string& name) { return DeviceName::parse(name).is_cpu(); };
  const auto cpus = std::ranges::count_if(names, is_cpu);
  if (cpus == std::ssize(names)) return {split_cpu(names, memory_cap)};
  if (cpus > 0)
    refuse("--devices {}: give CPUs or GPUs, not both, as GPUs' jobs need the cores", fmt::join(names, ","));
  return {named_gpus(names, memory_cap, probe)};
}

}  // namespace traind
