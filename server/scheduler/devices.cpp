#include "server/scheduler/devices.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <set>
#include <thread>

#include "base/cgroup.h"
#include "base/cores.h"
#include "base/device_name.h"
#include "base/error.h"
#include "base/text.h"
#include "server/launcher/query.h"
#include "server/log.h"
#include "server/strings.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// How long a worker may take to go once it has been killed.
constexpr auto kKillGrace = 5s;

struct Platform {
  const char* name;
  // It exists where the vendor's kernel driver is loaded.
  const char* device_file;
};
constexpr std::array kPlatforms{Platform{"cuda", "nvidiactl"}, Platform{"hip", "kfd"}};

// What a memory limit must leave for the daemon, and for the page cache that data and checkpoints pass through.
int64_t headroom_under(int64_t limit) {
  constexpr int64_t kLeastBytes = 128 << 20;
  constexpr int64_t kMostBytes = int64_t{4} << 30;
  return std::min(std::clamp(limit / 16, kLeastBytes, kMostBytes), limit / 4);
}

// The cores that the CPU quota can keep busy, but `least` if there are so many.
std::vector<int> cores_within_quota(size_t least = 1) {
  std::vector<int> cores = allowed_cores();
  cores.resize(std::min(std::max<size_t>(usable_cores(), least), cores.size()));
  return cores;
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
  const std::vector<int> cores = cores_within_quota(cpus.size());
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
  for (const int core : cores_within_quota()) device.add_cores(core);
}

v1::Device ready_gpu(v1::Device device, const DeviceRequest& request) {
  device.set_description(fmt::format("{} ({})", device.gpu().model(), device.gpu().architecture()));
  device.set_capacity_bytes(std::min(device.gpu().memory_bytes(), request.memory_cap));
  give_all_cores(device);
  if (!request.reserve_bytes) return device;
  if (*request.reserve_bytes >= device.capacity_bytes()) {
    refuse("--gpu-reserve is {}, and {} has {}, so no job could run", format_bytes(*request.reserve_bytes),
           device.name(), format_bytes(device.capacity_bytes()));
  }
  device.mutable_gpu()->set_reserve_bytes(*request.reserve_bytes);
  return device;
}

// Fills in everything but the task's platforms.
internal::ProbeTask task_for(const DeviceRequest& request) {
  internal::ProbeTask task;
  for (const std::string& name : request.names) task.add_devices(DeviceName::parse(name).text());
  // Sorted, as they are a part of the key under which a reserve is kept.
  const std::set<std::string> disabled(request.disabled.begin(), request.disabled.end());
  task.mutable_disabled()->Assign(disabled.begin(), disabled.end());
  task.set_cache(request.cache);
  return task;
}

std::vector<v1::Device> named_gpus(const DeviceRequest& request, const Prober& probe) {
  const std::vector<std::string>& names = request.names;
  std::set<std::string> platforms;
  for (const std::string& name : names) platforms.insert(DeviceName::parse(name).platform);
  internal::ProbeTask task = task_for(request);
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
    devices.push_back(ready_gpu(*device, request));
  }
  return devices;
}

FoundDevices default_devices(const DeviceRequest& request, const Prober& probe) {
  internal::ProbeTask task = task_for(request);
  for (const Platform& platform : kPlatforms) task.add_platforms(platform.name);
  const internal::Probe found = probe(task);
  FoundDevices result;
  for (const v1::Device& device : found.devices()) result.devices.push_back(ready_gpu(device, request));
  if (found.devices().empty()) result.devices = split_cpu({"cpu"}, request.memory_cap);
  for (const auto& [name, device_file] : kPlatforms) {
    if (!found.absences().contains(name)) continue;
    const std::string& reason = found.absences().at(name);
    result.notes.push_back(fmt::format("no {} device: {}", name, reason));
    const fs::path file = request.device_files / device_file;
    if (std::error_code unknown; !found.devices().empty() || !fs::exists(file, unknown)) continue;
    result.devices[0].add_warnings(
        as_message(fmt::format("jobs run on the CPU, though {} shows that this machine has a GPU: {}. Mend that and "
                               "restart the daemon, or choose the CPU with --devices cpu",
                               file.string(), reason)));
  }
  result.notes.emplace_back(found.devices().empty() ? "using the CPU, because no GPU was found"
                                                    : "using every GPU found; --devices chooses others");
  return result;
}

void log_gpu(const std::string& name, const v1::Gpu& gpu) {
  log_info("device {}: driver {}; opening it takes {}", name, gpu.driver(), format_bytes(gpu.context_bytes()));
  for (const v1::Library& library : gpu.libraries()) {
    log_info("device {}: {} {}", name, library.name(),
             library.problem().empty() ? library.version() : "is not used: " + library.problem());
  }
  if (!gpu.disabled().empty()) log_info("device {}: turned off: {}", name, fmt::join(gpu.disabled(), ", "));
  if (gpu.has_reserve_bytes()) log_info("device {}: each plan reserves {}", name, format_bytes(gpu.reserve_bytes()));
}

}  // namespace

int64_t host_memory_bytes(const fs::path& root) {
  const int64_t physical = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  const std::optional<int64_t> limit = cgroup_memory_bytes(root);
  return limit ? std::min(physical, *limit - headroom_under(*limit)) : physical;
}

internal::Probe probe_in_worker(const fs::path& worker_program, const internal::ProbeTask& task,
                                std::chrono::milliseconds timeout, const std::function<bool()>& is_stopping) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const auto check_wanted = [=] {
    if (is_stopping()) fail(ErrorCode::kUnavailable, "the daemon was told to stop");
    if (std::chrono::steady_clock::now() < deadline) return;
    fail(ErrorCode::kUnavailable, "the drivers did not answer in {:g} s; see whether nvidia-smi or rocm-smi does",
         std::chrono::duration<double>(timeout).count());
  };
  std::packaged_task<internal::Probe()> probing([=] {
    internal::DaemonMessage message;
    *message.mutable_probe() = task;
    v1::Device host;
    give_all_cores(host);
    return run_query(*make_local_launcher(worker_program), message, host, "looked for GPUs", {check_wanted}).probe();
  });
  std::future<internal::Probe> answer = probing.get_future();
  std::thread(std::move(probing)).detach();
  try {
    if (answer.wait_until(deadline + kKillGrace) == std::future_status::timeout) check_wanted();
    return answer.get();
  } catch (const Error& error) {
    internal::Probe probe;
    for (const std::string& platform : task.platforms()) (*probe.mutable_absences())[platform] = error.what();
    return probe;
  }
}

FoundDevices find_devices(const DeviceRequest& request, const Prober& probe) {
  const std::vector<std::string>& names = request.names;
  if (names.empty()) return default_devices(request, probe);
  const auto is_cpu = [](const std::string& name) { return DeviceName::parse(name).is_cpu(); };
  const auto cpus = std::ranges::count_if(names, is_cpu);
  if (cpus == 0) return {named_gpus(request, probe)};
  if (cpus < std::ssize(names)) {
    refuse("--devices {}: give CPUs or GPUs, not both, as GPUs' jobs need the cores", fmt::join(names, ","));
  }
  if (request.reserve_bytes || !request.disabled.empty()) {
    refuse("--gpu-disable and --gpu-reserve are for GPUs, and the devices are {}", fmt::join(names, ","));
  }
  return {split_cpu(names, request.memory_cap)};
}

void log_devices(const FoundDevices& found) {
  for (const std::string& note : found.notes) log_info("{}", note);
  for (const v1::Device& device : found.devices) {
    log_info("device {}: {}, {}", device.name(), device.description(), format_bytes(device.capacity_bytes()));
    if (device.has_gpu()) log_gpu(device.name(), device.gpu());
    for (const std::string& warning : device.warnings()) log_warning("device {}: {}", device.name(), warning);
  }
}

}  // namespace traind
