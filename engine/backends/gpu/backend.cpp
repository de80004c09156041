#include "engine/backends/gpu/backend.h"

#include "engine/backends/gpu/own_kernels.h"
#include "engine/backends/gpu/target.h"
#include "engine/backends/gpu/transfers.h"

namespace traind::gpu {
namespace {

class OpenDevice final : public GpuBackend {
 public:
  OpenDevice(Platform& platform, int index, BackendOptions options)
      : options_(std::move(options)),
        driver_(platform.open(index)),
        target_(make_target(driver_->info(), &platform)),
        kernels_(*driver_, platform.compiler(), DiskCache(options_.cache_folder)) {}

  Driver& driver() override { return *driver_; }

  int64_t workspace_bytes(const Launch& launch) const override { return target_->workspace_bytes(launch); }

  void compile_ahead(std::span<const ProgramPlan> plans) override {
    std::vector<const Launch*> launches;
    for (const ProgramPlan& plan : plans) {
      for (const Launch& launch : plan.program.launches) launches.push_back(&launch);
    }
    kernels_.prepare(launches);
  }

  std::unique_ptr<Kernel> compile(const Launch& launch) override { return kernels_.make(launch); }

  DeviceMemory allocate(int64_t bytes) override {
    DeviceMemory memory = driver_->allocate(bytes);
    driver_->fill(memory.get(), 0, bytes);
    transfers_.finish();
    return memory;
  }

  void upload(std::span<const std::byte> from, std::byte* to) override { transfers_.upload(from, to); }
  void download(const std::byte* from, std::span<std::byte> to) override { transfers_.download(from, to); }

 private:
  BackendOptions options_;
  std::unique_ptr<Driver> driver_;
  std::unique_ptr<Target> target_;
  OwnKernels kernels_;
  Transfers transfers_{*driver_};
};

}  // namespace

std::unique_ptr<GpuBackend> make_backend(Platform& platform, int index, BackendOptions options) {
  return std::make_unique<OpenDevice>(platform, index, std::move(options));
}

}  // namespace traind::gpu
