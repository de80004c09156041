#include "worker/device/probe.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/device_name.h"
#include "base/file.h"
#include "base/utf8.h"
#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/platform.h"
#include "worker/device/machine.h"
#include "worker/device/reserve.h"

namespace traind {
namespace {

// What the GPU loses when a second process opens it. Nothing if none can.
std::optional<int64_t> cost_of_another_context(gpu::Driver& driver, const std::string& device,
                                               const GpuFeatures& disabled) {
  std::vector<std::string> words{"traind-worker", "--hold", device};
  for (const std::string& feature : disabled) words.push_back("--gpu-disable=" + feature);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return std::nullopt;
  File own(ends[0], "the second process");
  File other(ends[1], "the probe");

  const int64_t before = driver.free_bytes();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  pid_t child = 0;
  const int error = posix_spawn(&child, "/proc/self/exe", &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return std::nullopt;
  other = {};
  char line = 0;
  const bool is_open = ::read(own.descriptor(), &line, 1) == 1;
  const int64_t cost = before - driver.free_bytes();
  own = {};
  ::waitpid(child, nullptr, 0);
  return is_open && cost > 0 ? std::optional(cost) : std::nullopt;
}

// A driver tells only the sum of this context and all other programs. Where that is small, it will do.
int64_t measure_context(gpu::Driver& driver, const std::string& device, const GpuFeatures& disabled) {
  const int64_t used = driver.info().memory_bytes - driver.free_bytes();
  if (used <= GpuReserve().context_bytes) return used;
  if (const std::optional<int64_t> cost = cost_of_another_context(driver, device, disabled))
    return std::min(*cost, used);
  // A GPU that has room for a second process and takes none is in exclusive mode, so no other program is using it.
  if (used < driver.free_bytes()) return used;
  fail(ErrorCode::kResourceExhausted, "other programs leave no room for a second context");
}

void examine(gpu::Platform& platform, int index, const internal::ProbeTask& task, v1::Device& device) {
  v1::Gpu& gpu = *device.mutable_gpu();
  const GpuFeatures disabled(task.disabled().begin(), task.disabled().end());
  try {
    const std::unique_ptr<gpu::Driver> driver = platform.open(index, disabled);
    for (const gpu::Library& library : driver->libraries()) {
      if (library.problem.empty()) continue;
      device.add_warnings(valid_utf8(gpu::slowdown_warning(library)));
      for (v1::Library& listed : *gpu.mutable_libraries()) {
        if (listed.name() == library.name) listed.set_problem(valid_utf8(library.problem));
      }
    }
    gpu.set_context_bytes(measure_context(*driver, device.name(), disabled));
    KeptReserve(gpu, task.cache()).keep_context(gpu.context_bytes());
  } catch (const Error& error) {
    device.add_warnings(valid_utf8(fmt::format(
        "{} could not be measured when the daemon started, so its reserve may be off: {}", gpu.model(), error.what())));
  }
}

void probe_platform(const std::string& name, const internal::ProbeTask& task, internal::Probe& probe) {
  gpu::Platform& platform = gpu::load_platform(name);
  const std::vector<gpu::DeviceInfo> infos = platform.devices();
  v1::Gpu common;
  common.set_driver(platform.driver_version());
  *common.mutable_disabled() = task.disabled();
  for (const gpu::Library& library : platform.libraries()) {
    v1::Library& listed = *common.add_libraries();
    listed.set_name(library.name);
    listed.set_version(library.version);
    listed.set_problem(valid_utf8(library.problem));
  }

  std::map<std::string, v1::Device> examined;  // By model.
  for (int index = 0; index < std::ssize(infos); ++index) {
    v1::Device& device = *probe.add_devices();
    device.set_name(DeviceName{name, index}.text());
    *device.mutable_gpu() = to_message(infos[index]);
    device.mutable_gpu()->MergeFrom(common);
    if (!task.devices().empty() && std::ranges::count(task.devices(), device.name()) == 0) continue;
    const auto [entry, is_new] = examined.try_emplace(device.gpu().model(), device);
    if (is_new) examine(platform, index, task, entry->second);
    *device.mutable_warnings() = entry->second.warnings();
    *device.mutable_gpu()->mutable_libraries() = entry->second.gpu().libraries();
    device.mutable_gpu()->set_context_bytes(entry->second.gpu().context_bytes());
  }
}

}  // namespace

internal::Probe probe_gpus(const internal::ProbeTask& task) {
  internal::Probe probe;
  for (const std::string& platform : task.platforms()) {
    try {
      probe_platform(platform, task, probe);
    } catch (const Error& error) {
      (*probe.mutable_absences())[platform] = valid_utf8(error.what());
    }
  }
  return probe;
}

void hold_gpu(std::string_view device, const GpuFeatures& disabled) {
  const DeviceName name = DeviceName::parse(device);
  const std::unique_ptr<gpu::Driver> driver = gpu::load_platform(name.platform).open(name.index, disabled);
  std::puts("");
  std::fflush(stdout);
  std::getchar();
}

}  // namespace traind
