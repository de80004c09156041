#include "worker/device.h"

#include "base/device_name.h"
#include "base/environment.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/gpu/platform.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Empty, so that nothing is kept, if the user has no home.
fs::path default_cache_folder() {
  const fs::path cache_home = environment_variable("XDG_CACHE_HOME");
  if (!cache_home.empty()) return cache_home / "traind";
  const fs::path home = environment_variable("HOME");
  return home.empty() ? home : home / ".cache/traind";
}

}  // namespace

OpenedDevice open_device(std::string_view name, gpu::BackendOptions options) {
  const DeviceName device = DeviceName::parse(name);
  if (device.is_cpu()) return {make_cpu_backend()};
  if (options.cache_folder.empty()) options.cache_folder = default_cache_folder();
  auto backend = gpu::make_backend(gpu::load_platform(device.platform), device.index, std::move(options));
  gpu::GpuBackend* const gpu = backend.get();
  return {std::move(backend), gpu};
}

}  // namespace traind
