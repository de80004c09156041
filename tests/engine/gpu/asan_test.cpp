// Kernels are compiled with AddressSanitizer here, and every tensor has an allocation of its own.

#include <gtest/gtest.h>

#include "engine/backends/gpu/unit.h"
#include "tests/engine/gpu/checks.h"

namespace traind::gpu {
namespace {

TEST(Sanitized, ConformanceCases) {
  const EmulatedGpu gpu({}, {.isolate_tensors = true});
  check_cases(*gpu.backend, conformance::all_cases(), DType::kBF16);
  if (is_slow_run()) check_cases(*gpu.backend, conformance::layer_cases(), DType::kF32);
}

TEST(Sanitized, RandomLaunches) {
  check_launches(*EmulatedGpu({.lanes = 64}).backend, random_launches(10'000, is_slow_run() ? 400 : 36));
}

void run_on_32_floats(const std::string& body) {
  const EmulatedGpu gpu;
  Driver& driver = gpu.backend->driver();
  const std::array<std::string, 1> source{"KERNEL(32)(float* y) { const int t = threadIdx.x; " + body + " }"};
  const auto module =
      driver.load(gpu.platform->compiler().compile(assemble_unit(source, driver.info()), driver.info()));
  const DeviceMemory y = driver.allocate(32 * sizeof(float));
  driver.launch(module->find(entry_name(source[0])), {.threads = 32}, std::array{y.get()}, {});
}

TEST(SanitizedDeathTest, CatchesOverruns) {
  EXPECT_DEATH(run_on_32_floats("y[t] = y[t + 1];"), "heap-buffer-overflow");
  EXPECT_DEATH(run_on_32_floats("__shared__ float s[31]; s[t] = y[t];"), "global-buffer-overflow");
}

}  // namespace
}  // namespace traind::gpu
