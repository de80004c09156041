// The functions that CUDA's runtime has and HIP's has not, or not by these names.

#include "tests/stand_ins/runtime.h"

namespace traind::stand_ins::cuda {
namespace {

using Graph = std::vector<Work>;

Handles<Graph> graphs("graph");
Handles<Graph> executables("executable graph");

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

Status cudaHostAlloc(void** start, size_t bytes, unsigned /*flags*/) {
  return answer(__func__, [&] { *start = current(kVendor).allocate_pinned(static_cast<int64_t>(bytes)); });
}

Status cudaFreeHost(void* start) {
  return answer(__func__, [&] { current(kVendor).free_pinned(start); });
}

Status cudaLibraryLoadData(cudaLibrary_t* library, const void* image, cudaJitOption* /*options*/, void** /*values*/,
                           unsigned /*count*/, cudaLibraryOption* /*library_options*/, void** /*library_values*/,
                           unsigned /*library_count*/) {
  return answer(__func__, [&] { load_module(reinterpret_cast<void**>(library), image); });
}

Status cudaLibraryUnload(cudaLibrary_t library) {
  return answer(__func__, [&] { unload_module(library); });
}

Status cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return answer(__func__, [&] { find_kernel(reinterpret_cast<void**>(kernel), library, name); });
}

Status cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return answer(__func__, [&] {
    expect_kernel(kernel);
    *attributes = {};
  });
}

Status cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** parameters, size_t shared_bytes,
                        cudaStream_t stream) {
  return answer(__func__, [&] { launch_kernel(kernel, blocks, threads, parameters, shared_bytes, stream); });
}

Status cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode /*mode*/) {
  return answer(__func__, [&] {
    const auto stream = streams().find(handle);
    stream->context.begin_capture(*stream);
  });
}

// The stream leaves the capture even if this fails.
Status cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  *graph = nullptr;
  std::exception_ptr failure;
  Graph captured;
  try {
    const auto stream = streams().find(handle);
    captured = stream->context.end_capture(*stream);
  } catch (const Failure&) {
    failure = std::current_exception();
  }
  return answer(__func__, [&] {
    if (failure) std::rethrow_exception(failure);
    graphs.add(graph, std::make_shared<Graph>(std::move(captured)));
  });
}

Status cudaGraphDestroy(cudaGraph_t graph) {
  return answer(__func__, [&] { graphs.release(graph); });
}

Status cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  return answer(__func__, [&] { executables.add(executable, graphs.find(graph)); });
}

Status cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return answer(__func__, [&] { executables.release(executable); });
}

Status cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return answer(__func__, [&] {
    executables.find(executable);
    streams().find(stream)->context.forbid_in_capture();
  });
}

Status cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return answer(__func__, [&] {
    const auto stream = streams().find(handle);
    const auto graph = executables.find(executable);
    stream->context.forbid_in_capture();
    for (const Work& work : *graph) stream->context.submit(*stream, work);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::cuda
