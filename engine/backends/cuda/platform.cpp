// NVIDIA's GPUs. The runtime finds the driver by itself, so this loads, plans and compiles where there is none.

#include <cuda_runtime_api.h>
#include <nvrtc.h>

#include <cstdlib>

#include "engine/backends/cuda/cublas.h"
#include "engine/backends/cuda/cudnn.h"
#include "engine/backends/cuda/nccl.h"
#include "engine/backends/gpu/vendor/rtc_compiler.h"
#include "engine/backends/gpu/vendor/runtime_graph.h"

namespace traind::gpu::cuda {
namespace {

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  CALL(nvrtcVersion, &major, &minor);
  return fmt::format("{}.{}", major, minor);
}

// NVRTC opens its builtins by name, and that search ignores this module's RUNPATH. It does find what is loaded already.
void open_nvrtc_builtins() {
  open_part(reinterpret_cast<void*>(&nvrtcVersion), "libnvrtc-builtins.so." + nvrtc_version());
}

// Runs `step` unless the library has failed an earlier one. A lack of memory is no fault of the library.
void try_library(Library& library, const std::function<void()>& step) {
  try {
    if (library.problem.empty()) step();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) throw;
    library.problem = error.what();
  }
}

Library load_library(std::string name, std::string (*load)()) {
  Library library{std::move(name)};
  try_library(library, [&] { library.version = load(); });
  return library;
}

class CudaCompiler final : public Compiler {
 public:
  std::string identity() const override { return fmt::format("nvrtc {} {}", nvrtc_version(), kStandard); }

  // A cubin, unlike PTX, needs no compiler in the driver, which may be older than NVRTC.
  std::string compile(const std::string& source, const DeviceInfo& device) const override {
    open_nvrtc_builtins();
    return compile_source<nvrtcGetCUBINSize, nvrtcGetCUBIN>(
        source, {"--gpu-architecture=" + device.architecture, kStandard, kAllOnDevice}, "nvrtcGetCUBIN");
  }

 private:
  static constexpr const char* kStandard = "--std=c++17";
  static constexpr const char* kAllOnDevice = "-default-device";  // Generic lambdas cannot be annotated.
};

class CudaModule final : public Module {
 public:
  explicit CudaModule(const std::string& binary) {
    CALL(cudaLibraryLoadData, Into(library_), binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  }
  ~CudaModule() override { RELEASE(cudaDeviceSynchronize)()(); }  // The module's kernels may still be queued.

  Function find(const std::string& name) override {
    cudaKernel_t kernel = nullptr;
    CALL(cudaLibraryGetKernel, &kernel, library_.get(), name.c_str());
    // Kernels load lazily. Reading the attributes makes this one take its device memory now, not during a step.
    cudaFuncAttributes attributes{};
    CALL(cudaFuncGetAttributes, &attributes, kernel);
    return kernel;
  }

 private:
  OWNED(cudaLibrary_t, cudaLibraryUnload) library_;
};

class CudaDriver final : public RuntimeDriver {
 public:
  CudaDriver(int index, DeviceInfo info, const GpuFeatures& disabled) : RuntimeDriver(index, std::move(info)) {
    if (is_nearly_full()) fail(ErrorCode::kResourceExhausted, "too little is free to start its libraries");
    // cuDNN opens cuBLASLt and NVRTC's builtins by name too.
    open_nvrtc_builtins();
    Library cublas = load_library("cuBLASLt", Cublas::load);
    if (!disabled.contains("cublaslt")) {
      try_library(cublas, [&] {
        cublas.candidates = std::bind_front(&Cublas::candidates, &cublas_.emplace(compute_stream(), disabled));
      });
      libraries_.push_back(cublas);
    }
    if (!disabled.contains("cudnn")) {
      Library& cudnn = libraries_.emplace_back(load_library("cuDNN", Cudnn::load));
      try_library(cudnn, [&] {
        cudnn_.emplace(compute_stream(), disabled).expect_engines();
        cudnn.candidates = std::bind_front(&Cudnn::offer, &*cudnn_);
      });
    }
  }

  DeviceMemory allocate_pinned(int64_t bytes) override {
    void* memory = nullptr;
    CALL(cudaHostAlloc, &memory, bytes, cudaHostAllocDefault);
    return {static_cast<std::byte*>(memory), RELEASE(cudaFreeHost)()};
  }

  void launch(Module::Function function, const Grid& grid, std::span<std::byte* const> pointers,
              std::span<const uint64_t> sizes) override {
    CALL(cudaLaunchKernel, function, dim3(grid.blocks[0], grid.blocks[1], grid.blocks[2]), dim3(grid.threads),
         parameters(pointers, sizes).data(), 0, compute_stream());
  }

  std::unique_ptr<Module> load(const std::string& binary) override { return std::make_unique<CudaModule>(binary); }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& queue_work) override {
    auto graph = std::make_unique<RuntimeGraph>(compute_stream(), queue_work);
    CALL(cudaGraphUpload, graph->executable(), compute_stream());
    return graph;
  }

  std::span<const Library> libraries() const override { return libraries_; }
  std::unique_ptr<Communicator> connect(Ranks& ranks) override { return connect_nccl(ranks, exchange_stream()); }

  std::map<std::string, std::string> properties() const override {
    cudaDeviceProp device{};
    CALL(cudaGetDeviceProperties, &device, index());
    auto properties = common_properties(device);
    properties["regsPerMultiprocessor"] = std::to_string(device.regsPerMultiprocessor);
    properties["sharedMemPerMultiprocessor"] = std::to_string(device.sharedMemPerMultiprocessor);
    if (cudnn_) properties["cudnn"] = cudnn_->device_properties();
    return properties;
  }

 private:
  std::optional<Cublas> cublas_;
  std::optional<Cudnn> cudnn_;
  std::vector<Library> libraries_;
};

DeviceInfo describe(int index) {
  cudaDeviceProp device{};
  CALL(cudaGetDeviceProperties, &device, index);
  return {.name = device.name,
          .architecture = fmt::format("sm_{}{}", device.major, device.minor),
          .lanes = device.warpSize,
          .multiprocessors = device.multiProcessorCount,
          .memory_bytes = static_cast<int64_t>(device.totalGlobalMem),
          .has_bf16 = device.major >= 8};
}

// The runtime gives one status both for a driver that is too old and for none at all.
std::string why_no_device(cudaError_t status) {
  const int driver = driver_number();
  if (driver == 0) return "no NVIDIA driver was found; install one or, in a container, pass the GPUs in";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver is for CUDA {}; update it to one for CUDA {}", version_text(driver),
                       CUDART_VERSION / 1000);
  }
  return fmt::format("CUDA finds no GPU (cudaGetDeviceCount: {}); see nvidia-smi and CUDA_VISIBLE_DEVICES",
                     cudaGetErrorString(status));
}

class CudaPlatform final : public Platform {
 public:
  // Left alone, CUDA numbers the fastest GPU first, so cuda:0 need not be nvidia-smi's GPU 0.
  CudaPlatform() { ::setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", /*overwrite=*/0); }

  std::vector<DeviceInfo> devices() override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess) throw Error(ErrorCode::kUnavailable, why_no_device(status));
    return describe_all(count, describe);
  }

  std::unique_ptr<Driver> open(int index, const GpuFeatures& disabled) override {
    return std::make_unique<CudaDriver>(index, device_at(devices(), index), disabled);
  }

  const Compiler& compiler() override { return compiler_; }
  const char* take_failed_release() override { return failed_release.exchange(nullptr); }
  std::string driver_version() const override { return version_text(driver_number()); }

  std::vector<Library> libraries() const override {
    return {{"CUDA", version_text(runtime_number())},
            {"NVRTC", nvrtc_version()},
            load_library("cuBLASLt", Cublas::load),
            load_library("cuDNN", Cudnn::load),
            load_library("NCCL", load_nccl)};
  }

  int64_t library_workspace_bytes(const Launch& launch, const DeviceInfo& /*device*/) const override {
    return std::max(Cublas::workspace_bytes(launch), Cudnn::workspace_bytes(launch));
  }

 private:
  CudaCompiler compiler_;
};

}  // namespace
}  // namespace traind::gpu::cuda

traind::gpu::Platform* traind_gpu_platform() {
  static traind::gpu::cuda::CudaPlatform platform;
  return &platform;
}
