#pragma once

#include <optional>

#include "engine/backends/gpu/device.h"
#include "engine/memory/plan.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// What a job is planned for. Making one opens no device.
struct Machine {
  std::unique_ptr<Target> target;
  int cores = 1;
  std::optional<gpu::DeviceInfo> gpu;
  // What the device may hand out.
  int64_t capacity_bytes = 0;
};

// One of the daemon's devices, with the cores that its workers run on.
Machine machine_of(const v1::Device& device, int cores);

// A GPU that need not be there, such as "h100". Notes in `plan` that it is an estimate, and for what.
Machine imagined_machine(std::string_view name, int cores, v1::Plan& plan);

// Asks each vendor's driver for its GPUs.
internal::Probe probe_gpus(const internal::ProbeTask& task);

}  // namespace traind
