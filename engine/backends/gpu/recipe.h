#pragma once

// How a launch runs on our own kernels. A recipe is a pure function of the launch and the device's description.

#include "engine/backends/gpu/device.h"
#include "engine/passes/compound.h"

namespace traind::gpu {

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

// Each of these is one kernel: for kFused, kFusedRows and kFusedBatch.
Recipe fused_recipe(const Launch& launch, const DeviceInfo& device);
Recipe fused_rows_recipe(const Launch& launch, const DeviceInfo& device);
Recipe fused_batch_recipe(const Launch& launch, const DeviceInfo& device);

// Runs a compound launch's steps one after another, each by its recipe in `steps`.
Recipe sequence_recipe(const Compound& compound, std::vector<Recipe> steps);

// For every other op of kind kKernel.
Recipe layer_recipe(const Launch& launch, const DeviceInfo& device);

}  // namespace traind::gpu
