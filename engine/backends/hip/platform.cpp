// AMD's GPUs. They run our own kernels only, so HIP's runtime and hipRTC are all that is needed.

#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <mutex>

#include "engine/backends/gpu/vendor/rtc_compiler.h"
#include "engine/backends/gpu/vendor/runtime_graph.h"

namespace traind::gpu::hip {
namespace {

std::string version_text(int version) {
  return fmt::format("{}.{}.{}", version / 10'000'000, version / 100'000 % 100, version % 100'000);
}

class HipCompiler final : public Compiler {
 public:
  // hiprtcVersion() gives the same answer in every release.
  std::string identity() const override {
    int version = 0;
    // Some releases need a device for this call.
    if (hipRuntimeGetVersion(&version) != hipSuccess) version = HIP_VERSION;
    return fmt::format("hiprtc {} {} {}", version, kStandard, kOptimization);
  }

  std::string compile(const std::string& source, const DeviceInfo& device) const override {
    const std::lock_guard lock(mutex_);  // The LLVM inside keeps its options in globals.
    return compile_source<hiprtcGetCodeSize, hiprtcGetCode>(
        source,
        {"--offload-arch=" + device.architecture, kStandard, kOptimization,
         device.lanes == 64 ? "-mwavefrontsize64" : "-mno-wavefrontsize64"},
        "hiprtcGetCode");
  }

 private:
  static constexpr const char* kStandard = "-std=c++17";
  static constexpr const char* kOptimization = "-O3";
  mutable std::mutex mutex_;
};

class HipModule final : public Module {
 public:
  explicit HipModule(std::string binary) : binary_(std::move(binary)) {
    CALL(hipModuleLoadData, Into(module_), binary_.data());
  }
  ~HipModule() override { RELEASE(hipDeviceSynchronize)()(); }  // The module's kernels may still be queued.

  Function find(const std::string& name) override {
    hipFunction_t function = nullptr;
    CALL(hipModuleGetFunction, &function, module_.get(), name.c_str());
    return function;
  }

 private:
  std::string binary_;  // Kept, as the runtime may go on reading it.
  OWNED(hipModule_t, hipModuleUnload) module_;
};

class HipGraph final : public RuntimeGraph {
 public:
  using RuntimeGraph::RuntimeGraph;
  ~HipGraph() override { RELEASE(hipDeviceSynchronize)()(); }  // The graph holds its queued kernels' arguments.
};

// Throws for the releases whose graphs are known to go wrong in ways that no trial can be relied on to show.
void require_sound_graphs(int version) {
  const int release = version / 100'000;
  if (release <= 502) {
    fail(ErrorCode::kUnimplemented, "HIP {} runs a module's kernels instead of capturing them; update ROCm",
         version_text(version));
  }
  if (release == 702) {  // ROCm/clr#279 and ROCm/hip#3902.
    fail(ErrorCode::kUnimplemented,
         "HIP {} is reported to give wrong results from a graph now and then; install another release of ROCm",
         version_text(version));
  }
}

class HipDriver final : public RuntimeDriver {
 public:
  using RuntimeDriver::RuntimeDriver;

  DeviceMemory allocate_pinned(int64_t bytes) override {
    void* memory = nullptr;
    CALL(hipHostMalloc, &memory, bytes, hipHostMallocDefault);
    return {static_cast<std::byte*>(memory), RELEASE(hipHostFree)()};
  }

  void launch(Module::Function function, const Grid& grid, std::span<std::byte* const> pointers,
              std::span<const uint64_t> sizes) override {
    CALL(hipModuleLaunchKernel, static_cast<hipFunction_t>(function), grid.blocks[0], grid.blocks[1], grid.blocks[2],
         grid.threads, 1, 1, 0, compute_stream(), parameters(pointers, sizes).data(), nullptr);
  }

  std::unique_ptr<Module> load(const std::string& binary) override { return std::make_unique<HipModule>(binary); }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& queue_work) override {
    require_sound_graphs(runtime_number());
    return std::make_unique<HipGraph>(compute_stream(), queue_work);
  }

  bool graphs_need_trial() const override { return true; }

  std::unique_ptr<Communicator> connect(Ranks& /*ranks*/) override {
    fail(ErrorCode::kUnimplemented, "traind does not use RCCL");
  }

  std::map<std::string, std::string> properties() const override {
    hipDeviceProp_t device{};
    CALL(hipGetDeviceProperties, &device, index());
    auto properties = common_properties(device);
    properties["gcnArchName"] = fmt::format("{:?}", std::string_view(device.gcnArchName));
    return properties;
  }
};

DeviceInfo describe(int index) {
  hipDeviceProp_t device{};
  CALL(hipGetDeviceProperties, &device, index);
  const std::string_view target = device.gcnArchName;  // Code for "gfx90a" runs on "gfx90a:sramecc+:xnack-".
  return {.name = device.name,
          .architecture = std::string(target.substr(0, target.find(':'))),
          .lanes = device.warpSize,
          .multiprocessors = device.multiProcessorCount,
          .memory_bytes = static_cast<int64_t>(device.totalGlobalMem),
          .has_bf16 = true};  // The kernels only store bf16, which needs no special instruction.
}

class HipPlatform final : public Platform {
 public:
  std::vector<DeviceInfo> devices() override {
    int count = 0;
    const hipError_t status = hipGetDeviceCount(&count);
    if (status != hipSuccess || count == 0) {
      fail(ErrorCode::kUnavailable,
           "HIP finds no AMD GPU (hipGetDeviceCount: {}); it needs the amdgpu driver, and access to /dev/kfd and "
           "/dev/dri",
           hipGetErrorName(status == hipSuccess ? hipErrorNoDevice : status));
    }
    return describe_all(count, describe);
  }

  std::unique_ptr<Driver> open(int index, const GpuFeatures& /*disabled*/) override {
    return std::make_unique<HipDriver>(index, device_at(devices(), index));
  }

  const Compiler& compiler() override { return compiler_; }
  const char* take_failed_release() override { return failed_release.exchange(nullptr); }
  std::string driver_version() const override { return version_text(driver_number()); }
  std::vector<Library> libraries() const override { return {{"HIP", version_text(runtime_number())}}; }
  int64_t library_workspace_bytes(const Launch& /*launch*/, const DeviceInfo& /*device*/) const override { return 0; }

 private:
  HipCompiler compiler_;
};

}  // namespace
}  // namespace traind::gpu::hip

traind::gpu::Platform* traind_gpu_platform() {
  static traind::gpu::hip::HipPlatform platform;
  return &platform;
}
