#pragma once

// The kernels that a program launches on a GPU, counted from its plan. The device need not be there.

#include "engine/backends/gpu/device.h"
#include "engine/passes/program.h"

namespace traind::gpu {

// Who wins where the tuner races our kernel against a library's product plus separate passes. A bare product goes to a
// library in either case, if one takes it, and counts as one kernel.
enum class Winner { kOurs, kLibraries };

// Of a launch that takes several kernels, the first has all the bytes and FLOPs. Workspaces' traffic is left out.
struct KernelCount {
  int64_t bytes = 0;
  double flops = 0;
  bool uses_matrix_instructions = false;
};

std::vector<KernelCount> count_kernels(const Launch& launch, const DeviceInfo& device, Winner winner);

// In the program's order. Collectives have no entry.
std::vector<KernelCount> count_kernels(const Program& program, const DeviceInfo& device, Winner winner);

}  // namespace traind::gpu
