#pragma once

#include <optional>

#include "engine/backends/gpu/device.h"
#include "engine/memory/plan.h"
#include "traind/internal/worker.pb.h"
#include "worker/device/reserve.h"

namespace traind {

// What a job is planned for. Making one opens no device.
struct Machine {
  std::unique_ptr<Target> target;
  int cores = 1;
  std::optional<gpu::DeviceInfo> gpu;
  // What the device may hand out.
  int64_t capacity_bytes = 0;
  GpuReserve gpu_reserve;
};

// One of the daemon's devices, with the cores that its workers run on.
Machine machine_of(const v1::Device& device, int cores, const internal::Folders& folders);

// A GPU that need not be there, such as "h100". Notes in `plan` that it is an estimate, and for what.
Machine imagined_machine(std::string_view name, int cores, v1::Plan& plan);

v1::Gpu to_message(const gpu::DeviceInfo& info);

}  // namespace traind
