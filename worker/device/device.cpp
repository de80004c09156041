#include "worker/device/device.h"

#include "base/device_name.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/gpu/platform.h"

namespace traind {

OpenedDevice open_device(std::string_view name, gpu::BackendOptions options) {
  const DeviceName device = DeviceName::parse(name);
  if (device.is_cpu()) return {make_cpu_backend()};
  auto backend = gpu::make_backend(gpu::load_platform(device.platform), device.index, std::move(options));
  gpu::GpuBackend* const gpu = backend.get();
  return {std::move(backend), gpu};
}

}  // namespace traind
