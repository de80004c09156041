#pragma once

#include "engine/backends/gpu/backend.h"

namespace traind {

struct OpenedDevice {
  std::unique_ptr<Backend> backend;
  gpu::GpuBackend* gpu = nullptr;  // The same object, unless the device is a CPU.
};

// Opens "cpu", "cpu:1", "cuda:0", "hip:0" or a device of any other module. A CPU has all of this process's cores.
// `options` are for a GPU. Throws kUnavailable, saying why, if the device is not there.
OpenedDevice open_device(std::string_view name, gpu::BackendOptions options = {});

}  // namespace traind
