// Each test makes a mistake that a GPU would punish, and expects the emulator to.

#include "tests/emulator/emulator.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "engine/backends/gpu/platform.h"
#include "engine/backends/gpu/unit.h"

namespace traind::emulator {
namespace {

using gpu::Stream;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsNan;

auto throws(const std::string& words) { return testing::ThrowsMessage<Error>(HasSubstr(words)); }

constexpr int kThreads = 128;
constexpr int64_t kBytes = kThreads * sizeof(float);

// The bodies of kernels over `float* y`, in which `t` is the thread.
const std::map<std::string, std::string> kBodies{
    {"count", "y[t] = t;"},
    {"reverse", "__shared__ float s[128]; s[t] = t; __syncthreads(); y[t] = s[127 - t];"},
    {"no barrier", "__shared__ float s[128]; s[t] = 1; y[t] = s[t > 0 ? t - 1 : 0];"},
    {"stale shared", "__shared__ float s[128]; if (blockIdx.x == 0) s[t] = 1; else y[t] = s[t];"},
    {"divergent barrier", "if (t < 64) __syncthreads();"},
    {"two barriers", "if (t < 64) {\n__syncthreads();\n} else {\n__syncthreads();\n}"},
    {"divergent shuffle", "if (t % 2 == 0) y[t] = warp_sum(1.0f);"},
    {"warp sum", "y[t] = warp_sum(1.0f);"},
    {"warp of 32", "float x = 1; for (int m = 16; m > 0; m /= 2) x += shuffle_xor(x, m); y[t] = x / kLanes;"},
    {"wide shuffle", "y[t] = shuffle_xor(1.0f, kLanes);"},
    {"misaligned load", "const auto p = *reinterpret_cast<const Pack<float, 4>*>(y + t % 4); y[t] = p.v[t % 3];"},
    {"misaligned store", "*reinterpret_cast<Pack<float, 4>*>(y + 2) = Pack<float, 4>{};"},
    {"huge shared", "__shared__ float s[12289]; s[t] = 1; y[t] = s[t];"},
};

std::string source_of(const std::string& name) {
  return "KERNEL(128)(float* y) { const int t = threadIdx.x; " + kBodies.at(name) + " }";
}

struct Device {
  explicit Device(const Options& options = {}) : platform(make_platform(options)) {
    static std::map<int, std::string> binaries;
    if (!binaries.contains(options.lanes)) {
      std::vector<std::string> sources;
      sources.reserve(kBodies.size());
      for (const auto& [name, body] : kBodies) sources.push_back(source_of(name));
      binaries[options.lanes] = platform->compiler().compile(assemble_unit(sources, driver->info()), driver->info());
    }
    module = driver->load(binaries[options.lanes]);
  }

  void launch(const std::string& name, const gpu::Grid& grid = {.threads = kThreads}) const {
    driver->launch(module->find(gpu::entry_name(source_of(name))), grid, std::array{y.get()}, {});
  }

  std::span<float> host() const { return {reinterpret_cast<float*>(pinned.get()), kThreads}; }

  std::vector<float> fetch(Stream stream = Stream::kCompute) const {
    driver->copy(stream, y.get(), pinned.get(), kBytes);
    event->record(stream);
    event->wait();
    return {host().begin(), host().end()};
  }

  std::vector<float> run(const std::string& name, const gpu::Grid& grid = {.threads = kThreads}) const {
    launch(name, grid);
    return fetch();
  }

  std::unique_ptr<gpu::Platform> platform;
  std::unique_ptr<gpu::Driver> driver = platform->open(0, {});
  std::unique_ptr<gpu::Module> module;
  std::unique_ptr<gpu::Event> event = driver->make_event();
  DeviceMemory y = driver->allocate(kBytes);
  DeviceMemory pinned = driver->allocate_pinned(kBytes);
};

TEST(Kernels, RunRightAtBothWidthsAndInBothOrders) {
  for (const int lanes : {32, 64}) {
    for (const bool reversed : {false, true}) {
      const Device device({.lanes = lanes, .reversed = reversed});
      const std::vector<float> y = device.run("reverse");
      for (int t = 0; t < kThreads; ++t) EXPECT_EQ(y[t], 127 - t);
      EXPECT_THAT(device.run("warp sum"), Each(lanes));
    }
  }
}

TEST(Kernels, SeeGarbageInFreshAndSharedMemory) {
  const Device device;
  EXPECT_THAT(device.fetch(), Each(IsNan()));
  device.launch("count");
  EXPECT_THAT(device.run("stale shared", {{2, 1, 1}, kThreads}), Each(IsNan()));
}

TEST(Kernels, AMissingBarrierShowsInOneOfTheOrders) {
  EXPECT_THAT(Device().run("no barrier"), Each(1));
  EXPECT_THAT(Device({.reversed = true}).run("no barrier"), Contains(IsNan()));
}

TEST(Kernels, AssumingAWarpOf32ShowsAt64) {
  EXPECT_THAT(Device().run("warp of 32"), Each(1));
  EXPECT_THAT(Device({.lanes = 64}).run("warp of 32"), Each(0.5));
}

TEST(Kernels, FaultsAreReportedAndStick) {
  const std::map<std::string, std::string> faults{
      {"divergent barrier", "is at the barrier in line"}, {"two barriers", "threads diverge"},
      {"divergent shuffle", "is at a shuffle"},           {"wide shuffle", "mask is 32"},
      {"misaligned load", "misaligned access"},           {"misaligned store", "misaligned access"}};
  for (const auto& fault : faults) {
    const Device device;
    EXPECT_THAT([&] { device.run(fault.first); }, throws(fault.second)) << fault.first;
    EXPECT_THAT([&] { device.run("count"); }, throws(fault.second));
  }
}

TEST(Kernels, BadLaunchesAreRefused) {
  const Device device;
  EXPECT_THAT([&] { device.launch("huge shared"); }, throws("49156 bytes of shared memory"));
  EXPECT_THAT([&] { device.launch("count", {{0, 1, 1}, 32}); }, throws("grid of 0"));
  EXPECT_THAT([&] { device.launch("count", {{1, 65536, 1}, 32}); }, throws("by 65536"));
  EXPECT_THAT([&] { device.launch("count", {.threads = 48}); }, throws("48 threads"));
  EXPECT_THAT([&] { device.launch("count", {.threads = 256}); }, throws("at most 128"));
  const gpu::Module::Function count = device.module->find(gpu::entry_name(source_of("count")));
  EXPECT_THAT([&] { device.driver->launch(count, {.threads = 32}, {}, {}); }, throws("takes 1 pointers, not 0"));
  EXPECT_THAT([&] { device.driver->launch(count, {.threads = 32}, std::array{device.y.get()}, std::array{1UL}); },
              throws("takes 0 bytes of sizes, not 8"));
  device.driver->launch(count, {.threads = 32}, std::array{device.pinned.get()}, {});
  EXPECT_THAT([&] { device.fetch(); }, throws("not in device memory"));
}

TEST(Kernels, TheCompilersLogIsInItsError) {
  const auto platform = make_platform();
  EXPECT_THAT([&] { platform->compiler().compile("int x = undeclared;", platform->devices()[0]); },
              throws("undeclared"));
}

TEST(Host, MemoryMustBePinnedAndLargeEnough) {
  const Device device({.memory_bytes = 4096});
  gpu::Driver& driver = *device.driver;
  std::vector<std::byte> pageable(kBytes);
  EXPECT_THAT([&] { driver.copy(Stream::kCopy, pageable.data(), device.y.get(), kBytes); }, throws("pinned"));
  EXPECT_THAT([&] { driver.copy(Stream::kCopy, device.pinned.get(), device.y.get() + 1, kBytes); }, throws("within"));
  EXPECT_THAT([&] { driver.fill(device.y.get(), 0, kBytes + 1); }, throws("within"));
  EXPECT_EQ(driver.free_bytes(), 4096 - kBytes);
  EXPECT_THAT([&] { driver.allocate(4096); },
              testing::Throws<Error>(testing::Property(&Error::code, ErrorCode::kResourceExhausted)));
}

TEST(Host, ACaptureRunsNothingAndAllowsOnlyComputeWork) {
  const Device device;
  gpu::Driver& driver = *device.driver;
  const auto captured = [&](const std::function<void()>& work) { return [&driver, work] { driver.capture(work); }; };
  EXPECT_THAT(captured([&] { driver.allocate(4); }), throws("allocating is not allowed"));
  EXPECT_THAT(captured([&] { device.event->wait(); }), throws("waiting is not allowed"));
  EXPECT_THAT(captured([&] { device.fetch(Stream::kCopy); }), throws("another stream"));

  const auto graph = driver.capture([&] { device.launch("warp sum"); });
  EXPECT_THAT(device.fetch(), Each(IsNan()));
  graph->replay();
  EXPECT_THAT(device.fetch(), Each(32));
}

TEST(Streams, ReadingWithoutAnEventGetsOldValues) {
  const Device device;
  device.launch("warp sum");
  EXPECT_THAT(device.fetch(Stream::kCopy), Each(IsNan()));
  device.event->record(Stream::kCompute);
  device.event->hold(Stream::kCopy);
  EXPECT_THAT(device.fetch(Stream::kCopy), Each(32));
}

TEST(Streams, ACopyReadsPinnedMemoryLate) {
  const Device device;
  std::ranges::fill(device.host(), 1);
  device.driver->copy(Stream::kCompute, device.pinned.get(), device.y.get(), kBytes);
  std::ranges::fill(device.host(), 2);
  EXPECT_THAT(device.fetch(), Each(2));
}

TEST(Streams, EagerCopiesOvertakeWorkThatTheyDoNotWaitFor) {
  const Device device({.eager_copies = true});
  std::ranges::fill(device.host(), 1);
  device.launch("warp sum");
  device.driver->copy(Stream::kCopy, device.pinned.get(), device.y.get(), kBytes);
  device.event->record(Stream::kCopy);
  device.event->hold(Stream::kCompute);
  EXPECT_THAT(device.fetch(), Each(32));
}

TEST(Module, TakesItsDeviceFromTheEnvironment) {
  setenv("EMULATED_LANES", "64", 1);
  setenv("EMULATED_MEMORY", "1MiB", 1);
  const auto driver = gpu::load_platform("emulated").open(0, {});
  EXPECT_EQ(driver->info().lanes, 64);
  EXPECT_EQ(driver->free_bytes(), 1 << 20);
  EXPECT_THAT([&] { driver->allocate(2 << 20); }, throws("1.0 MiB free"));
}

}  // namespace
}  // namespace traind::emulator
