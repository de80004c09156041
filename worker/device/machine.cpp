#include "worker/device/machine.h"

#include "base/device_name.h"
#include "base/error.h"
#include "base/utf8.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/gpu/known_devices.h"
#include "engine/backends/gpu/platform.h"
#include "engine/backends/gpu/target.h"

namespace traind {
namespace {

gpu::DeviceInfo from_message(const v1::Gpu& gpu) {
  return {gpu.model(), gpu.architecture(), gpu.lanes(), gpu.multiprocessors(), gpu.memory_bytes(), gpu.has_bf16()};
}

}  // namespace

Machine machine_of(const v1::Device& device, int cores, const internal::Folders& folders) {
  if (!device.has_gpu()) return {make_cpu_backend(), cores, std::nullopt, device.capacity_bytes()};
  const gpu::DeviceInfo info = from_message(device.gpu());
  return {gpu::make_target(info, &gpu::load_platform(DeviceName::parse(device.name()).platform)), cores, info,
          device.capacity_bytes(), KeptReserve(device.gpu(), folders.cache()).reserve()};
}

Machine imagined_machine(std::string_view name, int cores, v1::Plan& plan) {
  const gpu::KnownDevice& known = gpu::find_known_device(name);
  plan.set_estimate(true);
  plan.set_device(known.name);
  plan.set_gpu_model(known.info.name);
  plan.set_capacity_bytes(known.info.memory_bytes);
  plan.add_warnings(fmt::format("this is an estimate, made from a description of the {}", known.info.name));
  const gpu::Platform* platform = nullptr;
  try {
    platform = &gpu::load_platform(known.platform);
  } catch (const Error& error) {
    plan.add_warnings(valid_utf8(fmt::format("the vendor's libraries' workspaces are left out, as {}", error.what())));
  }
  return {gpu::make_target(known.info, platform), cores, known.info, known.info.memory_bytes};
}

v1::Gpu to_message(const gpu::DeviceInfo& info) {
  v1::Gpu gpu;
  gpu.set_model(valid_utf8(info.name.empty() ? info.architecture : info.name));  // HIP has no name for some.
  gpu.set_architecture(info.architecture);
  gpu.set_lanes(info.lanes);
  gpu.set_multiprocessors(info.multiprocessors);
  gpu.set_memory_bytes(info.memory_bytes);
  gpu.set_has_bf16(info.has_bf16);
  return gpu;
}

}  // namespace traind
