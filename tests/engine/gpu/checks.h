#pragma once

#include "engine/backends/gpu/backend.h"
#include "engine/conformance/case.h"
#include "tests/emulator/emulator.h"

namespace traind::gpu {

// The real back end, on the emulator.
struct EmulatedGpu {
  explicit EmulatedGpu(const emulator::Options& device = {}, const BackendOptions& options = {})
      : platform(emulator::make_platform(device)), backend(make_backend(*platform, 0, options)) {}

  std::unique_ptr<Platform> platform;
  std::unique_ptr<GpuBackend> backend;
};

// Whether scripts/test --slow is running.
bool is_slow_run();

// Both compare with the reference back end, and report to GoogleTest.
void check_cases(GpuBackend& backend, const std::vector<conformance::Case>& cases, DType precision);
void check_launches(GpuBackend& backend, const std::vector<Program>& programs);

// Programs of one fused launch each, with every kind of type, stride, misalignment, aliasing and reduction.
std::vector<Program> random_launches(uint64_t first_seed, int count);

}  // namespace traind::gpu
