#pragma once

// How a launch runs on our own kernels. A recipe is a pure function of the launch and the device's description.

#include "engine/backends/gpu/device.h"
#include "engine/passes/program.h"

namespace traind::gpu {

// A pointer that a kernel is passed.
struct Argument {
  enum Kind { kInput, kOutput, kWorkspace } kind;
  int index = 0;
  int64_t byte_offset = 0;  // From the start of the view, whose own offset is already in its address.
};

struct Grid {
  std::array<uint32_t, 3> blocks{1, 1, 1};
  uint32_t threads;  // A multiple of the lanes.
};

// One kernel call. Its arguments are the pointers and then, if there are any, the sizes: see sizes.h.
struct Dispatch {
  // In the dialect of kernels/prelude.cuh. It is compiled inside a namespace of its own, and defines one KERNEL.
  std::string source;
  Grid grid;
  std::vector<Argument> arguments;
  std::vector<uint64_t> sizes;
};

struct Recipe {
  std::vector<Dispatch> dispatches;
  int64_t workspace_bytes = 0;
};

Recipe fused_recipe(const Launch& launch, const DeviceInfo& device);

// For every other op of kind kKernel.
Recipe layer_recipe(const Launch& launch, const DeviceInfo& device);

}  // namespace traind::gpu
