// The tiles of kernels/mma.cuh, on the emulator's models of each vendor's instructions.

#include "engine/backends/gpu/layers/mma.h"

#include <gmock/gmock.h>

#include <cmath>

#include "engine/backends/gpu/unit.h"
#include "tests/emulator/emulator.h"

namespace traind::emulator {
namespace {

// With P = A * B, it writes P * B in both orders of depth, and the sums of P's rows. All values are small integers.
constexpr std::string_view kKernel = R"(
  DEVICE float a_at(int i, int k) { return (i * 5 + k * 3 + i * k) % 7 - 3; }
  DEVICE float b_at(int k, int j) { return (k * 2 + j * 7 + k * j * j) % 5 - 2; }

  KERNEL(kLanes)(float* y, T* staging) {
    __shared__ SharedTile<16, 32> a;  // A beside its transpose.
    __shared__ SharedTile<16, 48> b;
    for (int n = threadIdx.x; n < 256; n += kLanes) {
      const int i = n / 16, j = n % 16;
      staging[i * 32 + j] = staging[j * 32 + 16 + i] = from_float<T>(a_at(i, j));
      *b.at(i, j) = *b.at(j, 16 + i) = from_float<T>(b_at(i, j));
    }
    __syncthreads();
    for (int n = threadIdx.x; n < 64; n += kLanes) copy_async(a.at(n / 4, n % 4 * 8), staging, n * 8, true);
    commit_copies();
    wait_for_copies<kPendingGroups>();
    __syncthreads();
    Accumulator first{}, second{}, from_registers{}, from_shared{};
    multiply_add(first, load_left<true>(a, 0, 0), load_right<false>(b, 0, 0));
    multiply_add(second, load_left<false>(a, 16, 0), load_right<true>(b, 0, 16));
    multiply_add(from_registers, as_left(first), load_right<false>(b, 0, 0));
    store_sums(b, 0, 32, second);
    __syncthreads();
    multiply_add(from_shared, load_left<true>(b, 0, 32), load_right<true>(b, 0, 16));
    float totals[kLaneRows] = {};
    for (int n = 0; n < kLaneSums; ++n) totals[Accumulator::lane_row(n)] += first.v[n];
    for (int n = 0; n < kLaneSums; ++n) {
      float* at = y + Accumulator::row(n) * 16 + Accumulator::column(n);
      at[0] = from_registers.v[n];
      at[256] = from_shared.v[n];
      at[512] = row_sum(totals[Accumulator::lane_row(n)]);
    }
  })";

constexpr int kResults = 3 * 256;

std::vector<float> expected() {
  const auto a = [](int i, int k) { return (i * 5 + k * 3 + i * k) % 7 - 3; };
  const auto b = [](int k, int j) { return (k * 2 + j * 7 + k * j * j) % 5 - 2; };
  std::vector<float> y(kResults);
  for (int n = 0; n < 256; ++n) {
    for (int m = 0; m < 256; ++m) {
      const int term = a(n / 16, m / 16) * b(m / 16, m % 16);
      y[n] = y[256 + n] += static_cast<float>(term * b(m % 16, n % 16));
      y[512 + n] += static_cast<float>(term);
    }
  }
  return y;
}

std::vector<float> run(const Options& options, DType dtype, int pending_groups = 0) {
  const auto platform = make_platform(options);
  const auto driver = platform->open(0, {});
  const gpu::DeviceInfo& device = driver->info();
  Launch launch;
  launch.inputs.emplace_back().dtype = dtype;
  gpu::Source source(launch);
  add_mma(source, matrix_family(device, dtype).value(), dtype).number("kPendingGroups", pending_groups).code(kKernel);
  const gpu::Dispatch dispatch = source.dispatch(1, device.lanes, {});
  const auto module = driver->load(platform->compiler().compile(assemble_unit({&dispatch.source, 1}, device), device));

  constexpr int64_t kBytes = kResults * sizeof(float);
  const DeviceMemory y = driver->allocate(kBytes);
  const DeviceMemory staging = driver->allocate(kBytes);
  const DeviceMemory host = driver->allocate_pinned(kBytes);
  driver->launch(module->find(gpu::entry_name(dispatch.source)), dispatch.grid, std::array{y.get(), staging.get()}, {});
  driver->copy(gpu::Stream::kCompute, y.get(), host.get(), kBytes);
  const auto event = driver->make_event();
  event->record(gpu::Stream::kCompute);
  event->wait();
  const auto* values = reinterpret_cast<const float*>(host.get());
  return {values, values + kResults};
}

TEST(MatrixTiles, MultiplyOnEveryFamily) {
  for (const auto& [architecture, lanes] : {std::pair{"sm_80", 32}, {"gfx942", 64}, {"gfx1100", 32}}) {
    SCOPED_TRACE(architecture);
    EXPECT_EQ(run({.lanes = lanes, .architecture = architecture}, DType::kBF16), expected());
    EXPECT_EQ(run({.lanes = lanes, .reversed = true, .architecture = architecture}, DType::kF16), expected());
    EXPECT_NE(run({.lanes = lanes, .architecture = architecture, .has_wrong_layout = true}, DType::kBF16), expected());
  }
}

TEST(MatrixTiles, ACopyThatIsNotWaitedForHasNotLanded) {
  EXPECT_THAT(run({.architecture = "sm_80"}, DType::kBF16, 1), testing::Each(testing::IsNan()));
}

TEST(MatrixTiles, AreOnlyForDevicesThatAreKnownToHaveThem) {
  const auto family = [](const char* architecture, int lanes, DType dtype) {
    return gpu::matrix_family({.architecture = architecture, .lanes = lanes}, dtype);
  };
  EXPECT_EQ(family("sm_120", 32, DType::kF16), gpu::MatrixFamily::kNvidia);
  EXPECT_EQ(family("gfx90a", 64, DType::kBF16), gpu::MatrixFamily::kCdna);
  EXPECT_FALSE(family("gfx90a", 64, DType::kF16));
  EXPECT_FALSE(family("sm_90", 32, DType::kF32));
  EXPECT_FALSE(family("sm_75", 32, DType::kF16));
  EXPECT_FALSE(family("gfx1030", 32, DType::kF16));
  EXPECT_FALSE(family("gfx1201", 32, DType::kF16));
}

}  // namespace
}  // namespace traind::emulator
