// NVIDIA's GPUs. The runtime finds the driver by itself, so this loads, plans and compiles where there is none.

#include <cuda_runtime_api.h>
#include <nvrtc.h>

#include "engine/backends/cuda/cublas.h"
#include "engine/backends/cuda/cudnn.h"
#include "engine/backends/cuda/nccl.h"
#include "engine/backends/gpu/vendor/rtc_compiler.h"
#include "engine/backends/gpu/vendor/runtime_driver.h"

namespace traind::gpu::cuda {
namespace {

class CudaCompiler final : public Compiler {
 public:
  std::string identity() const override {
    int major = 0;
    int minor = 0;
    CALL(nvrtcVersion, &major, &minor);
    return fmt::format("nvrtc {}.{} {}", major, minor, kStandard);
  }

  // A cubin, unlike PTX, needs no compiler in the driver, which may be older than NVRTC.
  std::string compile(const std::string& source, const DeviceInfo& device) const override {
    return compile_source<nvrtcGetCUBINSize, nvrtcGetCUBIN>(source,
                                                            {"--gpu-architecture=" + device.architecture, kStandard});
  }

 private:
  static constexpr const char* kStandard = "--std=c++17";
};

class CudaModule final : public Module {
 public:
  explicit CudaModule(const std::string& binary) {
    CALL(cudaLibraryLoadData, Into(library_), binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  }
  ~CudaModule() override { cudaDeviceSynchronize(); }  // Its kernels may still be queued.

  Function find(const std::string& name) override {
    cudaKernel_t kernel = nullptr;
    CALL(cudaLibraryGetKernel, &kernel, library_.get(), name.c_str());
    // Kernels load lazily. This makes it take its device memory now, not in the middle of a step.
    cudaFuncAttributes attributes{};
    CALL(cudaFuncGetAttributes, &attributes, kernel);
    return kernel;
  }

 private:
  Owned<cudaLibrary_t, cudaLibraryUnload> library_;
};

class CudaGraph final : public CapturedGraph {
 public:
  CudaGraph(cudaStream_t stream, const std::function<void()>& queue_work) : stream_(stream) {
    Owned<cudaGraph_t, cudaGraphDestroy> graph;
    CALL(cudaStreamBeginCapture, stream, cudaStreamCaptureModeThreadLocal);
    try {
      queue_work();
    } catch (...) {
      cudaStreamEndCapture(stream, Into(graph));  // Leaves the stream usable.
      throw;
    }
    CALL(cudaStreamEndCapture, stream, Into(graph));
    CALL(cudaGraphInstantiate, Into(executable_), graph.get(), 0);
    CALL(cudaGraphUpload, executable_.get(), stream);
  }

  void replay() override { CALL(cudaGraphLaunch, executable_.get(), stream_); }

 private:
  cudaStream_t stream_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

class CudaDriver final : public RuntimeDriver {
 public:
  using RuntimeDriver::RuntimeDriver;

  DeviceMemory allocate_pinned(int64_t bytes) override {
    void* memory = nullptr;
    CALL(cudaHostAlloc, &memory, bytes, cudaHostAllocDefault);
    return {static_cast<std::byte*>(memory), Destroyer<cudaFreeHost>()};
  }

  void launch(Module::Function function, const Grid& grid, std::span<std::byte* const> pointers,
              std::span<const uint64_t> sizes) override {
    CALL(cudaLaunchKernel, function, dim3(grid.blocks[0], grid.blocks[1], grid.blocks[2]), dim3(grid.threads),
         parameters(pointers, sizes).data(), 0, compute_stream());
  }

  std::unique_ptr<Module> load(const std::string& binary) override { return std::make_unique<CudaModule>(binary); }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& queue_work) override {
    return std::make_unique<CudaGraph>(compute_stream(), queue_work);
  }

  std::vector<Candidate> candidates(const Launch& launch, int64_t workspace_bytes) override {
    std::vector<Candidate> result = cublas_.candidates(launch, workspace_bytes);
    std::ranges::move(cudnn_.candidates(launch, workspace_bytes), std::back_inserter(result));
    return result;
  }

#ifdef TRAIND_HAS_NCCL
  std::unique_ptr<Communicator> connect(Ranks& ranks) override { return connect_nccl(ranks, exchange_stream()); }
#endif

  std::string identity() const override {
    return fmt::format("{}, cuDNN {}, cuBLASLt {}", versions(), cudnnGetVersion(), cublasLtGetVersion());
  }

 private:
  Cublas cublas_{compute_stream()};
  Cudnn cudnn_{compute_stream()};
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
  int driver = 0;
  CALL(cudaDriverGetVersion, &driver);
  if (driver == 0) return "no NVIDIA driver was found; install one or, in a container, pass the GPUs in";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver is for CUDA {}.{}; update it to one for CUDA {}", driver / 1000,
                       driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  return fmt::format("CUDA finds no GPU ({}); see nvidia-smi and CUDA_VISIBLE_DEVICES", cudaGetErrorString(status));
}

class CudaPlatform final : public Platform {
 public:
  std::vector<DeviceInfo> devices() override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess) throw Error(ErrorCode::kUnavailable, why_no_device(status));
    return describe_all(count, describe);
  }

  std::unique_ptr<Driver> open(int index) override {
    return std::make_unique<CudaDriver>(index, device_at(devices(), index));
  }

  const Compiler& compiler() override { return compiler_; }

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
