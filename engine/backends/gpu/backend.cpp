#include "engine/backends/gpu/backend.h"

#include "engine/backends/gpu/own_kernels.h"
#include "engine/backends/gpu/queued_program.h"
#include "engine/backends/gpu/stream_exchange.h"
#include "engine/backends/gpu/target.h"
#include "engine/backends/gpu/tuner.h"

namespace traind::gpu {
namespace {

// Warns of vendor calls that failed to release a resource, in check() and in its destructor.
class ReleaseWatch {
 public:
  ReleaseWatch(Platform& platform, Report warn) : platform_(platform), warn_(std::move(warn)) {}

  // While an exception is in flight, a failed release is only a consequence of it, and is not reported.
  ~ReleaseWatch() {
    if (std::uncaught_exceptions() == 0) check();
  }

  void check() const {
    if (const char* const call = platform_.take_failed_release()) {
      warn_(fmt::format("{} failed, which changes no result; check the GPU with traind-worker --selftest", call));
    }
  }

 private:
  Platform& platform_;
  Report warn_;
};

// The vendors align pinned memory to pages, which suits any type.
class PinnedMemory final : public std::pmr::memory_resource {
 public:
  explicit PinnedMemory(Driver& driver) : driver_(driver) {}

 private:
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    DeviceMemory block = driver_.allocate_pinned(std::max<int64_t>(bytes, 1));
    void* const start = block.get();
    blocks_.emplace(start, std::move(block));
    return start;
  }
  void do_deallocate(void* start, size_t /*bytes*/, size_t /*alignment*/) override { blocks_.erase(start); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  Driver& driver_;
  std::map<void*, DeviceMemory> blocks_;
};

class OpenDevice final : public GpuBackend {
 public:
  OpenDevice(Platform& platform, int index, BackendOptions options)
      : options_(std::move(options)),
        releases_(platform, options_.warn),
        driver_(platform.open(index, options_.disabled)),
        target_(make_target(driver_->info(), &platform)),
        kernels_(*driver_, platform.compiler(), DiskCache(options_.cache_folder, "kernels")) {
    for (const Library& library : driver_->libraries()) {
      if (!library.problem.empty()) options_.warn(slowdown_warning(library));
    }
  }

  Driver& driver() override { return *driver_; }

  const Choices& choices() const override { return tuner_.choices(); }
  void pin(const Choices& choices) override { tuner_.pin(choices); }

  BackendStats stats() const override {
    return {kernels_.loaded_count(), kernels_.compiled_count(), tuner_.tuned_count(), tuner_.wrong_count()};
  }

  bool isolates_tensors() const override { return options_.isolate_tensors; }
  bool stages_inputs() const override { return target_->stages_inputs(); }
  double flops_per_byte() const override { return target_->flops_per_byte(); }
  int64_t workspace_bytes(const Launch& launch) const override { return target_->workspace_bytes(launch); }
  void combine(Program& program) const override { target_->combine(program); }
  void batch(Program& program) const override { target_->batch(program); }

  void compile_ahead(std::span<const ProgramPlan> plans) override {
    std::vector<const Launch*> launches;
    for (const ProgramPlan& plan : plans) {
      for (const Launch& launch : plan.program.launches) {
        if (launch.op->kind != OpKind::kCollective) launches.push_back(&launch);
      }
    }
    kernels_.prepare(launches);
    if (options_.prefers_matrix) tuner_.compile_matrix_kernels(launches);
  }

  std::unique_ptr<Kernel> compile(const Launch& launch) override { return kernels_.make(launch); }

  std::unique_ptr<LoadedProgram> load(const ProgramPlan& plan, Binding binding) override {
    last_user_ = nullptr;
    std::vector kernels = tuner_.choose(plan.program, binding.launches);
    auto program =
        make_queued_program(*driver_, plan, std::move(binding), std::move(kernels), recorder_, last_user_, exchange_);
    releases_.check();
    return program;
  }

  void join(Ranks& ranks) override { exchange_ = make_stream_exchange(*driver_, ranks, options_.warn); }

  DeviceMemory allocate(int64_t bytes) override {
    DeviceMemory memory = driver_->allocate(bytes);
    driver_->fill(memory.get(), 0, bytes);
    transfers_.finish();
    return memory;
  }

  std::pmr::memory_resource* pinned_memory() override { return &pinned_memory_; }

  void upload(std::span<const std::byte> from, std::byte* to) override { transfers_.upload(from, to); }
  void download(const std::byte* from, std::span<std::byte> to) override { transfers_.download(from, to); }

 private:
  BackendOptions options_;
  ReleaseWatch releases_;  // Outlives the driver.
  std::unique_ptr<Driver> driver_;
  std::unique_ptr<Target> target_;
  OwnKernels kernels_;
  PinnedMemory pinned_memory_{*driver_};
  Transfers transfers_{*driver_};
  Recorder recorder_{*driver_, kernels_, transfers_, !options_.disabled.contains("graphs"), options_.warn};
  Tuner tuner_{{*driver_, kernels_, transfers_, recorder_}, *target_, options_};
  const LoadedProgram* last_user_ = nullptr;
  std::unique_ptr<Exchange> exchange_;
};

}  // namespace

std::string slowdown_warning(const Library& library) {
  return fmt::format("{} cannot be used, so its layers run on plain kernels, many times slower: {}", library.name,
                     library.problem);
}

std::unique_ptr<GpuBackend> make_backend(Platform& platform, int index, BackendOptions options) {
  return std::make_unique<OpenDevice>(platform, index, std::move(options));
}

}  // namespace traind::gpu
