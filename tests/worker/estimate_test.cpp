#include "worker/plan/estimate.h"

#include <gtest/gtest.h>

namespace traind {
namespace {

TEST(Roofline, EachKernelTakesTheLargerOfItsArithmeticAndItsTraffic) {
  const gpu::Peaks peaks{.fp32_teraflops = 10, .matrix_teraflops = 100, .gigabytes_per_second = 400};
  const std::vector<gpu::KernelCount> kernels{
      {.bytes = 300'000'000, .flops = 1e11, .uses_matrix_instructions = true},   // 1 ms of traffic, 2 of arithmetic.
      {.bytes = 900'000'000, .flops = 1e11, .uses_matrix_instructions = true},   // 3 and 2.
      {.bytes = 900'000'000, .flops = 1e11, .uses_matrix_instructions = false},  // 3 and 20.
      {}};
  EXPECT_NEAR(roofline_seconds(kernels, peaks), 25e-3 + 4 * 2e-6, 1e-9);
}

TEST(KnownDevices, ARealCardIsRecognizedUnlessItIsAPartOrAVariant) {
  const auto name_of = [](const std::string& model, int multiprocessors, int64_t mebibytes) {
    const gpu::KnownDevice* const known =
        gpu::recognize_device({.name = model, .multiprocessors = multiprocessors, .memory_bytes = mebibytes << 20});
    return known != nullptr ? known->name : "none";
  };
  EXPECT_EQ(name_of("NVIDIA GeForce RTX 3060", 28, 12044), "rtx3060");
  EXPECT_EQ(name_of("Tesla T4", 40, 15102), "t4");
  EXPECT_EQ(name_of("Radeon RX 7900 XTX", 48, 24560), "rx7900xtx");
  EXPECT_EQ(name_of("AMD Radeon Pro W7900", 48, 46064), "w7900");
  EXPECT_EQ(name_of("NVIDIA GeForce RTX 3060", 28, 7970), "none");
  EXPECT_EQ(name_of("NVIDIA GeForce RTX 3060 Ti", 38, 7970), "none");
  EXPECT_EQ(name_of("AMD Instinct MI300X", 38, 196592), "none");
  for (const gpu::KnownDevice& known : gpu::known_devices()) EXPECT_EQ(gpu::recognize_device(known.info), &known);
}

}  // namespace
}  // namespace traind
